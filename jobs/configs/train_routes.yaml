# python -m jobs.train_routes --config jobs/configs/train_routes.yaml
network: s3://my-bucket/city.osm.pbf
gps: s3://my-bucket/gps/
out: s3://my-bucket/models/routes
workers: 1
# Settings: see docs/routes.md.
traffic: true
loop:
  epochs: 30
  seed: 0
