# Prepare and train on Kubernetes, with KubeRay: `kubectl apply -f jobs/rayjob.yaml`. See docs/clusters.md.
# Set the image (built from jobs/Dockerfile) and the bucket first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raysft
spec:
  entrypoint: >-
    bash -c 'python /app/jobs/prepare.py s3://my-bucket/chats/ --model HuggingFaceTB/SmolLM2-135M-Instruct
    --eval-fraction 0.01 --out s3://my-bucket/store
    && python /app/jobs/train.py s3://my-bucket/store --out s3://my-bucket/run
    --workers 4:16 --global-batch 48 --device gpu'
  # A second try keeps the finished splits.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: 2.61.0
    # Ray's head does not start without a token. With this, KubeRay makes one and gives it to every pod.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 120
    headGroupSpec:
      # Reachable only from inside the Kubernetes cluster.
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray
              image: &image registry.example.com/raysft:0.2.0
              # AWS_ACCESS_KEY_ID, HF_TOKEN and the like, where the pods have no identity of their own.
              envFrom: &credentials
                - secretRef: {name: raysft-credentials, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: *image
                envFrom: *credentials
                resources:
                  requests: {cpu: "14", memory: 48Gi}
                  limits: {cpu: "14", memory: 48Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        # `prepare` neither starts nor uses a pod with this label.
        labels: {raysft/only: train}
        rayStartParams: {}
        template:
          spec:
            # When a pod is evicted, as from a spot node, Ray gives its workers notice and waits for their checkpoint.
            terminationGracePeriodSeconds: 120
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                envFrom: *credentials
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                resources:
                  requests: {cpu: "40", memory: 320Gi, nvidia.com/gpu: "4"}
                  limits: {cpu: "40", memory: 320Gi, nvidia.com/gpu: "4"}
