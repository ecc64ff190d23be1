# python -m jobs.predict_routes --config jobs/configs/predict_routes.yaml
model: s3://my-bucket/models/routes
queries: s3://my-bucket/queries/
out: s3://my-bucket/predicted-routes
search: exact
