# Runs the `data_parallel` example as three pods, each of which is replaced by itself if it fails.
# Name an image that holds it below, and then:
#
#   kubectl create secret generic replicas-key --from-file=key=<(openssl rand -hex 32)
#   kubectl apply -f examples/launch/data-parallel-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: replicas
spec:
  # A headless Service gives each pod a name, which its replacement takes over.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: replicas
---
apiVersion: batch/v1
kind: Job
metadata:
  name: replicas
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # Each rank has its own retries, from Kubernetes 1.29 on.
  backoffLimitPerIndex: 3
  template:
    spec:
      subdomain: replicas
      restartPolicy: Never
      containers:
        - name: replica
          image: your-image-with-data-parallel
          command: [data_parallel]
          env:
            - name: GRADWIRE_SIZE
              value: "3"
            # Rank i listens at the i-th, and a replacement joins through any.
            - name: GRADWIRE_ADDRESS
              value: replicas-0.replicas:29500,replicas-1.replicas:29500,replicas-2.replicas:29500
            - name: GRADWIRE_KEY
              valueFrom:
                secretKeyRef:
                  name: replicas-key
                  key: key
          resources:
            requests:
              cpu: "1"
              memory: 256Mi
