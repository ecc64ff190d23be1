# python -m jobs.evaluate_destinations --config jobs/configs/evaluate_destinations.yaml
model: s3://my-bucket/models/destinations
stays: s3://my-bucket/stays/test/
out: s3://my-bucket/reports/destinations
targets: last
