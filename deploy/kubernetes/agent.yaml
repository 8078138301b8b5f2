# See docs/reference/agent.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: braid-agent
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: braid-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: braid-agent}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux}
      # GPU nodes are usually tainted.
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          # Built from the Dockerfile beside this file, and pushed to a registry of yours.
          image: braid-agent:0.1.0
          env:
            # A job's pod joins this group with securityContext.supplementalGroups.
            - {name: BRAID_AGENT_GROUPS, value: "2723"}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, NET_ADMIN, NET_RAW, IPC_LOCK]
          # No limit on memory: each queue that is kept takes 10 MiB, so it depends on the NIC.
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          volumeMounts:
            - {name: socket, mountPath: /run/braid}
      volumes:
        - name: socket
          hostPath: {path: /run/braid, type: DirectoryOrCreate}
