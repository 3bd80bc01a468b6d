from dataclasses import dataclass, field

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import softfuse
from softfuse.compat.flash_attn import flash_attn_with_kvcache
from tests.helpers.checks import assert_same_bits, capture, judge
from tests.helpers.inputs import LAYOUTS, dense, relaid

HEADS = (4, 2)
CAPACITY = 48
FORMS = ("plain", "number", "batch_idx", "paged", "leftpad", "leftpad and batch_idx")


@dataclass
class Step:
    """A call whose K and V are views of one buffer, with NaN in every place that no token has."""

    form: str
    batch: int = 3
    queries: int = 3
    new: int = 3
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.q = dense(self.queries, 0, batch=self.batch, heads=HEADS)[0]
        self.k, self.v = dense(0, self.new, batch=self.batch, heads=HEADS)[1:]
        self.history = torch.randn(self.batch, CAPACITY, 2, HEADS[1], 64).bfloat16()
        self.cached = [20] * 5 if self.form == "number" else [43, 0, 15, 30, 7]
        self.starts = [17, 0, 15, 1, 2] if "leftpad" in self.form else [0] * 5
        self.cached, self.starts = self.cached[: self.batch], self.starts[: self.batch]
        self.pages = torch.arange(self.batch)[:, None]
        self.indices = {"cache_seqlens": torch.tensor(self.cached, dtype=torch.int32)}
        if self.form == "number":
            self.indices["cache_seqlens"] = 20
        if "leftpad" in self.form:
            self.indices["cache_leftpad"] = torch.tensor(self.starts, dtype=torch.int32)
        if "batch_idx" in self.form:
            self.pages = torch.randperm(6)[: self.batch, None]
            self.indices["cache_batch_idx"] = self.pages[:, 0].int()
        if self.form == "paged":
            self.pages = torch.randperm(18)[: 3 * self.batch].view(-1, 3)
            self.indices["block_table"] = self.pages.int()
        self.buffer = self.stored(self.history, self.cached)

    def stored(self, tokens, ends):
        places = torch.arange(CAPACITY)
        is_live = (places >= torch.tensor(self.starts)[:, None]) & (
            places < torch.tensor(ends)[:, None]
        )
        tokens = tokens.where(is_live[..., None, None, None], torch.nan)
        per_sequence = self.pages.shape[1]
        pages = tokens.view(self.pages.numel(), -1, *tokens.shape[2:])
        buffer = pages.new_full((6 * per_sequence, *pages.shape[1:]), torch.nan)
        buffer[self.pages.flatten()] = pages
        return buffer

    def run(self, function=flash_attn_with_kvcache, caches=None, **more):
        return function(
            self.q, *(caches or self.buffer.unbind(2)),
            *((self.k, self.v) if self.new else ()),
            **self.indices, **self.options, **more, return_softmax_lse=True,
        )  # fmt: skip

    def check(self, out, lse, q=None, k=None):
        """q and k stand in for the step's own, which a rotary embedding changes."""
        q, k = (self.q, self.k) if q is None else (q, k)
        tokens = self.history.clone()
        for i, cached in enumerate(self.cached):
            tokens[i, cached : cached + self.new] = torch.stack([k[i], self.v[i]], 1)
        ends = [cached + self.new for cached in self.cached]
        assert_same_bits(self.buffer, self.stored(tokens, ends))
        assert out.is_contiguous()
        assert lse.is_contiguous()
        formula = {name.removesuffix("_size"): value for name, value in self.options.items()}
        for i, (start, end) in enumerate(zip(self.starts, ends, strict=True)):
            tensors = q[i, None], *tokens[i, None, start:end].unbind(2)
            judge(out[i, None], lse[i, None], softfuse.reference.attention, tensors, formula)


def every_option():
    return {"causal": True, "window_size": (20, 0), "softcap": 5.0, "alibi_slopes": torch.rand(4)}


@pytest.mark.parametrize("new", [0, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_step(device, form, new):
    step = Step(form, new=new, options=every_option())
    step.check(*step.run())


@pytest.mark.parametrize("form", FORMS[-2:])
@pytest.mark.parametrize(
    "layouts", [*((name, name) for name in LAYOUTS), ("head_major", "sliced")], ids="-".join
)
def test_left_padding_with_any_strides(device, form, layouts):
    step = Step(form, options={"causal": True})
    caches = [*map(relaid, step.buffer.unbind(2), layouts)]
    results = step.run(caches=caches)
    step.buffer = torch.stack(caches, 2)
    step.check(*results)


def test_left_padding_in_part_of_a_longer_cache(device):
    step = Step("leftpad")
    longer = step.buffer.new_full((6, CAPACITY + 5, *step.buffer.shape[2:]), torch.nan)
    step.buffer = longer[:, 5:].copy_(step.buffer)
    step.check(*step.run())


def test_left_padding_in_a_full_cache_that_all_share(device):
    q, (_, k, v) = dense(2, 0, batch=2)[0], dense(0, 30)
    caches = k.expand(2, -1, -1, -1), v.expand(2, -1, -1, -1)
    out, lse = flash_attn_with_kvcache(
        q, *caches, cache_leftpad=torch.tensor([4, 29]), return_softmax_lse=True
    )
    for i, start in enumerate((4, 29)):
        tensors = q[i, None], k[:, start:], v[:, start:]
        judge(out[i, None], lse[i, None], softfuse.reference.attention, tensors, {})


def rotary_tables(pairs, rows=CAPACITY):
    """Sixteenths, whose products with bfloat16 leave float32 nothing to round differently."""
    cos, sin = (torch.randint(-16, 17, (2, rows, pairs)) / 16).bfloat16()
    return {"rotary_cos": cos, "rotary_sin": sin}


def rotated(tensor, positions, rotary_cos, rotary_sin, rotary_interleaved=True):
    turns = torch.complex(rotary_cos.float(), rotary_sin.float())[positions][:, :, None]
    pairs = turns.shape[-1]
    real = torch.arange(pairs) * (2 if rotary_interleaved else 1)
    imaginary = real + (1 if rotary_interleaved else pairs)
    result = tensor.float()
    turned = torch.complex(result[..., real], result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(tensor.dtype)


def check_rotary(step, results, rotary, queries_advance=True):
    first = torch.tensor(step.cached)[:, None]
    q = rotated(step.q, first + torch.arange(step.queries) * queries_advance, **rotary)
    step.check(*results, q, rotated(step.k, first + torch.arange(step.new), **rotary))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("pairs", "interleaved"), [(32, True), (32, False), (8, True), (8, False)])
def test_rotary(device, form, pairs, interleaved):
    step = Step(form, options={"causal": True})
    rotary = rotary_tables(pairs) | {"rotary_interleaved": interleaved}
    check_rotary(step, step.run(**rotary), rotary)


@pytest.mark.parametrize("new", [1, 5])
@pytest.mark.parametrize(
    ("window", "queries_advance"),
    [((-1, -1), False), ((9, -1), True), ((-1, 2), True), ((CAPACITY, -1), False)],
    ids=str,
)
def test_rotary_queries_advance_only_under_a_mask(device, window, queries_advance, new):
    step, rotary = Step("plain", new=new, options={"window_size": window}), rotary_tables(16)
    check_rotary(step, step.run(**rotary), rotary, queries_advance)


def compiled(function=flash_attn_with_kvcache, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("new", [0, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_compiled_step(device, form, new):
    step = Step(form, new=new, options=every_option())
    step.check(*step.run(compiled()))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["number", "paged", "leftpad and batch_idx"])
def test_one_graph_serves_every_batch_and_length(device, form):
    function, rotary = compiled(dynamic=True), rotary_tables(16, 50)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, tokens in ((5, 5), (3, 3)):
            step = Step(form, batch, tokens, tokens, {"causal": True})
            check_rotary(step, step.run(function, **rotary), rotary)


@pytest.mark.slow
def test_one_graph_serves_caches_of_every_size(device):
    function = compiled(backend="inductor", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, capacity in ((3, 20), (5, 33)):
            q, k, v = dense(1, capacity, batch=batch, heads=HEADS)
            new = dense(0, 1, batch=batch, heads=HEADS)[1:]
            caches, lengths = (k.clone(), v.clone()), torch.arange(batch)
            assert_same_bits(
                function(q, *caches, *new, cache_seqlens=lengths),
                flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=lengths),
            )
            assert_same_bits(caches, (k, v))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_layer_of_a_buffer(device, backend):
    step = Step("plain")
    function = compiled(lambda layer: step.run(caches=layer.unbind(2)), backend)
    unwritten = step.buffer
    layers = torch.stack([unwritten] * 3)
    for layer in (1, 0, 2):
        step.buffer = layers[layer]
        assert_same_bits(step.buffer, unwritten)
        step.check(*function(layers[layer]))


def test_a_compiled_step_in_inference_mode(device):
    with torch.inference_mode():
        step = Step("paged")
        step.check(*step.run(compiled()))


def test_an_exported_step_writes_the_cache_and_loses_no_gradient_in_silence(device):
    class Decode(torch.nn.Module):
        def forward(self, q, k_cache, v_cache, k, lengths):
            return flash_attn_with_kvcache(q, k_cache, v_cache, k, k, cache_seqlens=lengths)

    q, k_cache, v_cache = dense(1, 8, batch=2)
    rest = k_cache, v_cache, q.clone(), torch.tensor([3, 5])
    with torch.no_grad():
        exported = torch.export.export(Decode(), (q, *rest)).module()
    out = exported(q.clone().requires_grad_(), *rest)
    assert_same_bits(v_cache[1, 5], q[1, 0])
    with pytest.raises(NotImplementedError, match="has no gradient"):
        out.sum().backward()


def test_a_compiled_loop_over_a_growing_length(device):
    q, k, v = dense(12, 12, batch=2, heads=HEADS)
    caches = [torch.full_like(k, torch.nan) for _ in range(2)]
    function = compiled()
    for length in range(12):
        token = (t[:, length, None].clone() for t in (k, v))
        out, lse = function(
            q[:, length, None].clone(), *caches, *token, cache_seqlens=length,
            return_softmax_lse=True,
        )  # fmt: skip
    assert_same_bits(caches, [k, v])
    judge(out, lse, softfuse.reference.attention, (q[:, -1:], k, v), {})


def largest_allocation(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as run:
        call()
    events = run.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "leftpad"])
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_no_cache_is_copied(device, form, backend):
    # Far more than the workspace.
    capacity = 1 << 17 if device == "cuda" else 1 << 14
    step, rotary = Step(form, options={"causal": True}), rotary_tables(16, capacity)
    whole = step.buffer.new_empty(2, 6, capacity, HEADS[1], 64)
    step.buffer = whole[:, :, :CAPACITY].movedim(0, 2).copy_(step.buffer)
    function = compiled(backend=backend, dynamic=True) if backend else flash_attn_with_kvcache

    def call():
        return step.run(function, whole.unbind(), **rotary)

    check_rotary(step, call(), rotary)
    assert largest_allocation(call) < whole[0].nbytes / 2


@pytest.mark.parametrize("form", ["plain", "paged", "leftpad and batch_idx"])
def test_a_step_replays(gpu, form):
    step, rotary = Step(form, options={"causal": True}), rotary_tables(16)
    graph, results = capture(lambda: step.run(**rotary))
    step.cached = [29, 5, 45]
    step.indices["cache_seqlens"].copy_(torch.tensor(step.cached))
    step.buffer.copy_(step.stored(step.history, step.cached))
    graph.replay()
    check_rotary(step, results, rotary)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["q", "k"])
def test_a_step_runs_with_gradients_on_and_raises_for_them(device, name, is_compiled):
    step = Step("plain")
    getattr(step, name).requires_grad_()
    out, lse = step.run(compiled() if is_compiled else flash_attn_with_kvcache)
    with torch.no_grad():
        step.check(out, lse)
    assert not step.buffer.requires_grad
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("options", [{}, {"cache_leftpad": torch.zeros(0, dtype=torch.int32)}])
def test_an_empty_batch(options):
    q, k, v = dense(2, 8, batch=0, heads=HEADS)
    out, lse = flash_attn_with_kvcache(q, k, v, **options, return_softmax_lse=True)
    assert (out.shape, lse.shape) == (q.shape, (0, 4, 2))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cache_leftpad", -1, r"cache_leftpad\[2\] is -1"),
        ("cache_leftpad", 16, r"cache_leftpad\[2\] is 16"),
        ("cache_batch_idx", 6, r"cache_batch_idx\[2\] is 6"),
        ("cache_seqlens", 46, "sequence 2 has 49 keys"),
    ],
)
def test_a_bad_index_beside_left_padding(device, name, value, message):
    step = Step("leftpad and batch_idx")
    before = step.buffer.clone()
    expected, _ = step.run(caches=before.clone().unbind(2))
    step.indices[name][2] = value
    if device == "cuda":
        expected[2] = torch.nan
        assert_same_bits(step.run(caches=step.buffer.unbind(2))[0], expected)
    else:
        with pytest.raises(ValueError, match=message):
            step.run()
        assert_same_bits(step.buffer, before)


def test_a_compiled_step_that_overflows_reaches_no_other_sequence(device):
    step = Step("plain")
    before = step.buffer.clone()
    step.indices["cache_seqlens"][0] = 46
    if device == "cuda":
        assert step.run(compiled())[0][0].isnan().all()
    else:
        with pytest.raises(RuntimeError, match="sequence 0 has 49 keys"):
            step.run(compiled())
    assert_same_bits(step.buffer[0], before[0])
    assert not step.buffer[1, 0].equal(torch.stack([step.k[0, 2], step.v[0, 2]]))


def test_wrong_arguments_are_named_and_write_nothing():
    step, rotary = Step("leftpad"), rotary_tables(16)
    before = step.buffer.clone()
    for message, changes in {
        "need each other": {"rotary_cos": rotary["rotary_cos"]},
        "at least the 48 positions": rotary_tables(16, 47),
        "rotary_dim of at most 64": rotary_tables(33),
        "rotary_sin has shape": rotary | {"rotary_sin": rotary["rotary_sin"][:, :8]},
        "cache_leftpad has shape": {"cache_leftpad": torch.tensor([1])},
        "cache_leftpad is torch.float32": {"cache_leftpad": torch.zeros(3)},
        "block_table and cache_leftpad": {"block_table": step.pages},
        "alibi_slopes": {"alibi_slopes": torch.ones(5)},
        "without cache_seqlens": {"cache_seqlens": None},
        r"cache_batch_idx has shape \[2\]": {"cache_batch_idx": torch.arange(2)},
        "v has shape .* with q's B = 3": {"v": step.v[:2]},
        "a query has position 48": rotary | {"q": step.q.repeat(1, 2, 1, 1), "causal": True},
    }.items():
        arguments = {"q": step.q, "k": step.k, "v": step.v, **step.indices, **changes}
        k_cache, v_cache = step.buffer.unbind(2)
        with pytest.raises(ValueError, match=message):
            flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, **arguments)
    assert_same_bits(step.buffer, before)
    with pytest.raises(ValueError, match="at least q's 3"):
        flash_attn_with_kvcache(step.q, *step.buffer[:2].unbind(2))


def test_a_full_cache(device):
    q, k, v = dense(2, 50, batch=2, heads=HEADS)
    out, lse = flash_attn_with_kvcache(q, k, v, return_softmax_lse=True)
    judge(out, lse, softfuse.reference.attention, (q, k, v), {})

    kept, lengths = k.clone(), torch.tensor([49, -1])
    arguments = q, k, v, *dense(2, 2, batch=2, heads=HEADS)[1:]
    if device == "cuda":
        assert flash_attn_with_kvcache(*arguments, cache_seqlens=lengths).isnan().all()
    else:
        with pytest.raises(ValueError, match="sequence 0 has 51 keys"):
            flash_attn_with_kvcache(*arguments, cache_seqlens=lengths)
    assert_same_bits(k, kept)


def test_a_step_that_raises_writes_nothing():
    q, k, v = dense(1, 8, batch=2)
    before = k.clone(), v.clone()
    with pytest.raises(ValueError, match="sequence 1 has 9 keys"):
        flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=torch.tensor([3, 8]))
    assert_same_bits((k, v), before)


def test_a_plain_step_replays(gpu):
    q, k, v = dense(1, 300, batch=2, heads=HEADS)
    new, lengths = dense(1, 1, batch=2, heads=HEADS)[1:], torch.tensor([1, 1])

    def step():
        return flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=lengths)

    graph, out = capture(step)
    lengths.copy_(torch.tensor([299, 77]))
    graph.replay()
    assert_same_bits(k[1, 77], new[0][1, 0])
    assert_same_bits(out, step())
