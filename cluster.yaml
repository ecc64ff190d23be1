# A Ray cluster on AWS. Create the roles of deploy/cluster-roles.yaml, then run in this directory: ray up cluster.yaml
cluster_name: mobility
auth_mode: token
# No more than the CPU workers' own limit, so that pending CPU tasks do not start GPU nodes.
max_workers: 16
idle_timeout_minutes: 5

# Ray makes a security group that admits SSH from anywhere, and all else only from the cluster's own nodes.
# To narrow that, give every node type your own `SecurityGroupIds` and `SubnetIds`.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # Its cores and memory are for jobs' drivers, which fit the turn costs and the count tables.
    resources: {CPU: 0}
    node_config:
      <<: &machine
        # Ubuntu 24.04 with NVIDIA's driver. The parameter exists in every region.
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
      InstanceType: m7i.2xlarge
      IamInstanceProfile: {Name: mobility-head}
  cpu:
    min_workers: 1
    max_workers: 16
    resources: {}
    node_config:
      <<: *machine
      InstanceType: m7i.2xlarge
      IamInstanceProfile: {Name: mobility-worker}
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    # Started for training with `--gpus 1`. A training worker may request up to 8 CPUs beside its GPU.
    min_workers: 0
    max_workers: 2
    resources: {}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: mobility-worker}

# Not the whole checkout: Ray reads every mounted file, excluded or not, to see whether any has changed.
file_mounts:
  ~/source/mobility: mobility
  ~/source/pyproject.toml: pyproject.toml
  ~/source/README.md: README.md
  ~/source/constraints.txt: constraints.txt
rsync_exclude: [__pycache__]

# uv installs the same Python on all nodes, and the build of PyTorch that suits the node. Ray's autoscaler needs boto3.
setup_commands:
  - sudo apt-get update -q && sudo apt-get -o DPkg::Lock::Timeout=600 install -q -y python3-venv
  - python3 -m venv ~/uv && ~/uv/bin/pip install uv==0.14.1
  - test -d ~/venv || ~/uv/bin/uv venv --managed-python --python 3.14.8 ~/venv
  - >-
    ~/uv/bin/uv pip install --python ~/venv --torch-backend auto --compile-bytecode
    --constraints ~/source/constraints.txt --reinstall-package mobility ~/source boto3
  - grep -qF '. ~/venv/bin/activate' ~/.bashrc || echo '. ~/venv/bin/activate' >>~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# `ray up` sets OMP_NUM_THREADS=1, which every driver would inherit.
# The dashboard and the Jobs API listen on loopback. `ray dashboard cluster.yaml` reaches them through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; unset OMP_NUM_THREADS;
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_DATA_USAGE_DISABLED=1 RAY_GRAFANA_HOST=DISABLED
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; unset OMP_NUM_THREADS;
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_DATA_USAGE_DISABLED=1 RAY_GRAFANA_HOST=DISABLED
    ray start --address=$RAY_HEAD_IP:6379
