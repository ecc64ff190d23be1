# python -m jobs.aggregate_routes --config jobs/configs/aggregate_routes.yaml
model: s3://my-bucket/models/routes
routes: s3://my-bucket/routes/
out: s3://my-bucket/aggregates
period: hour_of_week
min_vehicles: 5
