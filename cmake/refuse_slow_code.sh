# Runs a compiler command, and fails if ptxas reports that it gave up a kernel's speed. It only
# mentions serialised wgmma and an ignored setmaxnreg (C75xx) in passing, and carries on. If
# LOCAL_BYTES is set, no thread may take more local memory than that.
report=$("$@" 2>&1)
status=$?
refuse() {
  printf '%s\nerror: this kernel would run far below its speed: %s\n' "$report" "$1" >&2
  exit 1
}
case $report in *'(C75'??')'*) refuse "see ptxas's report above" ;; esac
taken=$(printf '%s\n' "$report" | sed -n 's/^ *\([0-9]*\) bytes stack frame.*/\1/p' | sort -n | tail -n 1)
if [ "${taken:-0}" -gt "${LOCAL_BYTES:-${taken:-0}}" ]; then
  refuse "it takes $taken bytes of local memory, and its budget is $LOCAL_BYTES"
fi
printf '%s\n' "$report" | grep -Ev '^(ptxas info| +[0-9]+ bytes stack frame|$)' >&2
exit $status
