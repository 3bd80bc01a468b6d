# Runs a compiler command, and fails if it reports that it gave up a kernel's speed. ptxas only
# mentions serialised wgmma and an ignored setmaxnreg (C75xx) in passing, and carries on. If
# LOCAL_BYTES is set, no thread may take more local memory than that, and on AMD's GPUs none may
# spill a register.
report=$("$@" 2>&1)
status=$?
refuse() {
  printf '%s\nerror: this kernel would run far below its speed: %s\n' "$report" "$1" >&2
  exit 1
}
case $report in *'(C75'??')'*) refuse "see ptxas's report above" ;; esac
taken=$(printf '%s\n' "$report" | sed -n -e 's/^ *\([0-9]*\) bytes stack frame.*/\1/p' \
  -e 's/.*ScratchSize .bytes.lane.: \([0-9]*\).*/\1/p' | sort -n | tail -n 1)
if [ "${taken:-0}" -gt "${LOCAL_BYTES:-${taken:-0}}" ]; then
  refuse "it takes $taken bytes of local memory, and its budget is $LOCAL_BYTES"
fi
case $LOCAL_BYTES:$report in [0-9]*'VGPRs Spill: '[1-9]*) refuse "it spills registers" ;; esac
printf '%s\n' "$report" | grep -Ev '^(ptxas info| +[0-9]+ bytes stack frame|$)|kernel-resource-usage' >&2
exit $status
