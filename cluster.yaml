# An autoscaling cluster on AWS: `ray up cluster.yaml`, from this folder. See docs/clusters.md.
cluster_name: raysft
max_workers: 20
upscaling_speed: 20
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # Runs the drivers and no tasks.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      # Ubuntu 24.04 with NVIDIA's driver. To pin the system too, put the ami-... id that this resolves to.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}

  # Preparation. Losing one costs the splits that it was working on, so these are spot machines.
  cpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      InstanceType: m7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings: *disk
      # The profile that `ray up` makes for the head. It gives the workers their access to S3.
      IamInstanceProfile: &profile {Name: ray-autoscaler-v1}

  # Training: four L40S each. A run saves itself on notice and goes on with the other nodes, so these are spot too.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    # `prepare` neither starts nor uses a node with this label.
    labels: {raysft/only: train}
    node_config:
      InstanceType: g6e.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

# Nodes get the pinned libraries, with those for LoRA and Mistral. raysft itself comes with each job.
file_mounts:
  ~/requirements.txt: requirements.txt
  ~/requirements-dev.txt: requirements-dev.txt
  ~/spot-notice.sh: jobs/spot-notice.sh

setup_commands:
  - test -e ~/venv/bin/pip || (sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install -y python3-venv && python3 -m venv ~/venv)
  - grep -q venv/bin/activate ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc
  - ~/venv/bin/pip install --quiet -r ~/requirements.txt -c ~/requirements-dev.txt peft 'mistral-common[sentencepiece]'
head_setup_commands:
  - ~/venv/bin/pip install --quiet boto3==1.45.8
worker_setup_commands: []

# The dashboard runs any code that it is sent, so it listens on loopback only: `ray dashboard` tunnels to it.
# `ray job stop` gives a job that many seconds after SIGTERM, in which `train` writes a checkpoint.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_JOB_STOP_WAIT_TIME_S=300 ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
  - RAY_ADDRESS=$RAY_HEAD_IP:6379 setsid --fork bash ~/spot-notice.sh http://169.254.169.254 </dev/null &>~/spot-notice.log
