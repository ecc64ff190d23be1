# python -m jobs.train_destinations --config jobs/configs/train_destinations.yaml
stays: s3://my-bucket/stays/train/
out: s3://my-bucket/models/destinations
workers: 1
# Settings: see docs/destinations.md.
loop:
  epochs: 5
  seed: 0
