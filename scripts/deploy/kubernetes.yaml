# Replicas of one model, each with GPUs of its own. Set the image, the model and the GPU counts, then:
#   kubectl create secret generic tally --from-literal=TALLY_API_KEY=... --from-literal=HF_TOKEN=...
#   kubectl apply -f scripts/deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tally
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a surge would wait for a spare GPU
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: tally}
  template:
    metadata:
      labels: {app: tally}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
        prometheus.io/path: /metrics
    spec:
      # A Service named tally would otherwise fill the environment with TALLY_ variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60  # the pause, --grace-seconds, and time for the workers to exit
      initContainers:
        - name: build
          image: &image registry.example.com/tally:0.1.0
          args:
            - tally
            - build-engine
            - --engine=trtllm
            - --model=Qwen/Qwen2.5-7B-Instruct
            - --tensor-parallel-size=1
            - --output=/cache/engine
            - --if-missing
          envFrom: &secrets
            - secretRef: {name: tally}
          resources: &gpus
            limits: {nvidia.com/gpu: 1}
          volumeMounts: &mounts
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      containers:
        - name: tally
          image: *image
          args: [tally, serve, --engine-dir=/cache/engine, --host=0.0.0.0, --triton-host=0.0.0.0]
          envFrom: *secrets
          resources: *gpus
          volumeMounts: *mounts
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: openai, containerPort: 9000}
          # Triton says that it is ready even when a Python stub has died. The probe goes through them.
          startupProbe:
            exec: &probe
              command: [tally, probe, "--url=127.0.0.1:8001"]
            timeoutSeconds: 15
            periodSeconds: 15
            failureThreshold: 120
          readinessProbe:
            exec: *probe
            timeoutSeconds: 15
            periodSeconds: 15
            failureThreshold: 2
          livenessProbe:  # patient, because tally serve restarts Triton itself and a model is slow to load
            exec: *probe
            timeoutSeconds: 15
            periodSeconds: 60
            failureThreshold: 15
          lifecycle:
            preStop:  # the Service needs a moment to stop sending requests here
              exec:
                command: [sleep, "5"]
      volumes:
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tally
spec:
  selector: {app: tally}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: openai, port: 9000, targetPort: openai}
---
# The key guards only the gateway, so Triton's own ports are open only to pods that are labelled for it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tally
spec:
  podSelector:
    matchLabels: {app: tally}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: openai}, {port: metrics}]
    - ports: [{port: http}, {port: grpc}]
      from:
        - podSelector:
            matchLabels: {tally-client: "true"}
