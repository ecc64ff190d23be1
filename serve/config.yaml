# serve deploy serve/config.yaml
# Start the cluster in this repository's root, with fast-path.env and MOBILITY_TOKEN in each node's environment.
# Keep the applications' names. Without a route model, keep only the last one and give it the prefix `/`.
http_options:
  host: 127.0.0.1  # 0.0.0.0 for other machines, and on a cluster of several nodes
  port: 8000
logging_config:
  enable_access_log: false  # OSRM's URLs hold coordinates
applications:
  - name: mobility-routes
    import_path: serve.app:routes
    route_prefix: /
    args: &settings
      routes: /models/routes
      destinations: /models/destinations
  - name: mobility-recovery
    import_path: serve.app:recovery
    route_prefix: /v1/recover
    args: *settings
  - name: mobility-destinations
    import_path: serve.app:destinations
    route_prefix: /v1/destinations
    args: *settings
