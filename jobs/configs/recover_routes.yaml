# python -m jobs.recover_routes --config jobs/configs/recover_routes.yaml
model: s3://my-bucket/models/routes
gps: s3://my-bucket/gps/
out: s3://my-bucket/recovered-routes
# Settings: see docs/recovery.md.
max_gap_s: 600
stop_s: 300
