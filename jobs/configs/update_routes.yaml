# python -m jobs.update_routes --config jobs/configs/update_routes.yaml
model: s3://my-bucket/models/routes
network: s3://my-bucket/new-city.osm.pbf
gps: s3://my-bucket/new-gps
out: s3://my-bucket/models/routes-updated
