# kubectl create serviceaccount mobility, and give that account access to the bucket
# kubectl apply -f deploy/rayjob.yaml
# Needs KubeRay 1.6 or later, and the image of deploy/Dockerfile.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mobility-recover-routes
spec:
  entrypoint: >-
    mobility routes recover
    --gps s3://your-bucket/gps --network s3://your-bucket/network --out s3://your-bucket/recovered
  # Each retry starts a new cluster, and resumes from the step cache in the bucket.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    # Without this, any pod that reaches Ray's own ports can run code on the cluster.
    authOptions:
      mode: token
    headGroupSpec:
      # Its cores and memory are for the job's driver.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: mobility
          containers:
            - name: ray
              image: &image your-registry/mobility:0.5.1
              resources:
                requests: {cpu: 4, memory: 16Gi}
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: mobility
            containers:
              - name: ray
                image: *image
                resources:
                  requests: {cpu: 8, memory: 24Gi}
                  limits: {cpu: 8, memory: 24Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        # Raise this for a training job with `--gpus 1`. Its workers may each request up to 8 CPUs too.
        maxReplicas: 0
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: mobility
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                resources:
                  requests: {cpu: 8, memory: 24Gi, nvidia.com/gpu: 1}
                  limits: {cpu: 8, memory: 24Gi, nvidia.com/gpu: 1}
