#!/usr/bin/env bash
# Runs on an EC2 spot machine, and passes EC2's two-minute notice of interruption on to Ray, which does not look for it.
# Its argument is the address of the instance metadata service. RAY_ADDRESS names the head.
set -u
metadata=$1

ask() { curl --silent --fail --noproxy '*' --max-time 2 "$@"; }

has_notice() {
  token=$(ask --request PUT --header 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$metadata/latest/api/token") &&
    ask --header "X-aws-ec2-metadata-token: $token" "$metadata/latest/meta-data/spot/instance-action"
}

until has_notice; do
  sleep 2
done
ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message 'EC2 spot interruption' \
  --deadline-remaining-seconds 120
