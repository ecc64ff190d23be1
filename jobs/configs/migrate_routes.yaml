# python -m jobs.migrate_routes --config jobs/configs/migrate_routes.yaml
routes: s3://my-bucket/recovered-routes
from: s3://my-bucket/models/routes
to: s3://my-bucket/models/routes-updated
out: s3://my-bucket/migrated-routes
