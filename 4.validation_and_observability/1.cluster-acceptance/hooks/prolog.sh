#!/usr/bin/env bash
# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
#
# In slurm.conf: Prolog=/path/to/prolog.sh
# Asks the doctor before each job. When a prolog fails, Slurm drains the node and requeues the job.
set -u

# Slurm gives a hook no PATH, and runs it as root, so only root should be able to write to this environment.
export PATH=/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin # The last is Slurm's place on AWS.
venv=/opt/seatrial
waivers=/etc/seatrial/waivers.toml

check=(doctor --local)
[[ ! -e $waivers ]] || check+=(--expect "$waivers")
reason=$("$venv/bin/seatrial" "${check[@]}" 2>&1 | tail -n 1; exit "${PIPESTATUS[0]}") && exit 0
# Only a finding is the node's fault. A lost mount or a slip in this file would otherwise drain every node.
if [[ $reason != "seatrial: FAIL"* ]]; then
  logger -t seatrial -- "$0 reached no verdict: $reason"
  exit 0
fi
scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="$reason"
exit 1
