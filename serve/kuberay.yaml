# kubectl create serviceaccount mobility, and give that account read access to the bucket
# kubectl create configmap mobility-fast-path --from-env-file <(tr -d '"' <serve/fast-path.env)
# kubectl create secret generic mobility-token --from-literal MOBILITY_TOKEN=$(openssl rand -hex 24)
# kubectl apply -f serve/kuberay.yaml
# Needs KubeRay 1.6 or later, and the image of deploy/Dockerfile.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: mobility
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: mobility-routes
        import_path: serve.app:routes
        route_prefix: /
        args: &settings
          routes: s3://your-bucket/models/routes
          destinations: s3://your-bucket/models/destinations
          watch_s: 30
          scaling:
            routes: {num_cpus: 1, min_replicas: 2, max_replicas: 16}
            recovery: {num_cpus: 1, max_replicas: 8}
            destinations: {num_cpus: 1, max_replicas: 8}
      - name: mobility-recovery
        import_path: serve.app:recovery
        route_prefix: /v1/recover
        args: *settings
      - name: mobility-destinations
        import_path: serve.app:destinations
        route_prefix: /v1/destinations
        args: *settings
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    # Without this, any pod that reaches Ray's own ports can run code on the cluster.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template: &pod
        spec:
          serviceAccountName: mobility
          containers:
            - name: ray
              image: your-registry/mobility:0.5.1
              env:
                - {name: PYTHONPATH, value: /app}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
              envFrom:
                - configMapRef: {name: mobility-fast-path}
                - secretRef: {name: mobility-token}
              resources:
                requests: {cpu: 4, memory: 8Gi}
                limits: {cpu: 4, memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template: *pod
