# Runs a compiler command, and fails if ptxas reports that it gave up a kernel's speed. It only
# mentions serialised wgmma and an ignored setmaxnreg (C75xx) in passing, and carries on.
report=$("$@" 2>&1)
status=$?
[ -z "$report" ] || printf '%s\n' "$report" >&2
if printf '%s' "$report" | grep -Eq '\(C75[0-9]{2}\)|Registers are spilled'; then
  echo "error: this kernel would run far below its speed; see ptxas's report above" >&2
  exit 1
fi
exit $status
