# Runs `braid doctor` on four nodes. An indexed Job numbers the ranks, and a headless Service names rank 0.
# Replace IMAGE with one that has braid. This has not been applied to a cluster.
apiVersion: v1
kind: Service
metadata: {name: braid}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: braid}
---
apiVersion: batch/v1
kind: Job
metadata: {name: braid}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      subdomain: braid
      restartPolicy: Never
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {job-name: braid}}}
      containers:
        - name: rank
          image: IMAGE
          # Rank 0's name resolves only once its pod has an address.
          command:
            - sh
            - -c
            - until getent hosts braid-0.braid; do sleep 1; done; BRAID_RANK=$JOB_COMPLETION_INDEX exec braid doctor
          env:
            - {name: BRAID_WORLD, value: "4"}
            - {name: BRAID_MASTER, value: "braid-0.braid:29501"}
            - {name: BRAID_JOIN_TIMEOUT, value: "600"}
            - {name: BRAID_PORTS, value: 7000-7511}
            - {name: BRAID_KEY, valueFrom: {secretKeyRef: {name: braid, key: key}}}
