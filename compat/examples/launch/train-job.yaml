# Runs the `train` example as three pods. Name an image that holds it below, and then:
#
#   kubectl create secret generic train-key --from-file=key=<(openssl rand -hex 32)
#   kubectl apply -f examples/launch/train-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # A headless Service gives each pod a name: train-0.train is rank 0.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # When one rank fails all three do, so this allows two restarts of the group.
  backoffLimit: 6
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: your-image-with-train
          # To resume after a restart, mount a ReadWriteMany volume and add --checkpoint DIR.
          command: [train]
          env:
            - name: GRADWIRE_SIZE
              value: "3"
            - name: GRADWIRE_ADDRESS
              value: train-0.train:29500
            - name: GRADWIRE_KEY
              valueFrom:
                secretKeyRef:
                  name: train-key
                  key: key
          resources:
            requests:
              cpu: "1"
              memory: 256Mi
