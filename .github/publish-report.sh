#!/usr/bin/env bash
# Turns results/SESSION/ for each of $SESSIONS into report/ and the job summary.
# Fails if a result is wrong, or a session failed, is incomplete or left nothing.
set -euo pipefail
status=0

if [[ $SESSIONS_ENDED != success ]]; then
    printf '> **Not every session succeeded.** The list of jobs shows which.\n\n' >> "$GITHUB_STEP_SUMMARY"
    status=1
fi

for session in $SESSIONS; do
    mkdir -p "results/$session"
    if [[ -z $(find "results/$session" -name run.json) ]]; then
        printf '{"format": 1, "backend": "%s", "device": "%s", "not_run": "%s"}\n' \
            "${session%_*}" "${session##*_}" "the job $session left no results" > "results/$session/run.json"
        status=1
    fi
done

# A report is written even when its exit status says that something is wrong.
mkdir -p report
for file in markdown:report.md html:report.html json:report.json junit:junit.xml; do
    conformance report results --format "${file%:*}" -o "report/${file#*:}" || status=1
done
cat report/report.md >> "$GITHUB_STEP_SUMMARY"
exit "$status"
