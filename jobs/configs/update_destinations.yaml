# python -m jobs.update_destinations --config jobs/configs/update_destinations.yaml
model: s3://my-bucket/models/destinations
stays: s3://my-bucket/stays/today/
out: s3://my-bucket/models/destinations-updated
workers: 1
