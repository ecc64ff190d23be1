# python -m jobs.compute_matrix --config jobs/configs/compute_matrix.yaml
model: s3://my-bucket/models/routes
origins: s3://my-bucket/depots.csv
destinations: s3://my-bucket/customers/
time: "2027-01-11T08:30:00+00:00"
out: s3://my-bucket/matrix
