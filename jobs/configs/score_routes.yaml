# python -m jobs.score_routes --config jobs/configs/score_routes.yaml
model: s3://my-bucket/models/routes
routes: s3://my-bucket/routes/
out: s3://my-bucket/scored-routes
