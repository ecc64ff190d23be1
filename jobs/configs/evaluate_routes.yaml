# python -m jobs.evaluate_routes --config jobs/configs/evaluate_routes.yaml
model: s3://my-bucket/models/routes
routes: s3://my-bucket/recovered-routes
out: s3://my-bucket/reports/routes
