# python -m jobs.predict_destinations --config jobs/configs/predict_destinations.yaml
model: s3://my-bucket/models/destinations
stays: s3://my-bucket/stays/current/
out: s3://my-bucket/predicted-destinations
top: 4
