# Installs Keel on each node as /opt/keel/current, and serves the node's metrics on port 9473.
# Put your registry's name for the image of packaging/Containerfile in both places. pod.yaml shows a job that uses it.
apiVersion: v1
kind: Namespace
metadata:
  name: keel
  labels:
    # For hostPath and hostNetwork.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: keel
  namespace: keel
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: keel}
  updateStrategy:
    # No job depends on these pods, and nodes should not differ for long.
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: keel}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9473"}
    spec:
      # It gives the node's name, and shows the NICs where RDMA devices belong to one network namespace.
      hostNetwork: true
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: amd.com/gpu, operator: Exists}
      initContainers:
        - name: install
          image: keel:0.1.0
          command:
            - sh
            - -euc
            # Each build gets a folder, which never changes. So a job that runs, or starts meanwhile, has one whole Keel.
            - |
              build=$(keel --version | tr ' ' -)-$(cat /opt/keel/bin/keel /opt/keel/lib/libnccl-net-keel.so | sha256sum | cut -c -8)
              cd /node/opt/keel
              if [ ! -d "$build" ]; then
                rm -rf draft
                cp -a /opt/keel draft
                sync --file-system draft
                mv draft "$build"
              fi
              ln -sfn "$build" current
              chmod 1777 /var/lib/keel
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: programs, mountPath: /node/opt/keel}
            - {name: state, mountPath: /var/lib/keel}
      containers:
        - name: metrics
          image: keel:0.1.0
          command: [keel, metrics, --host, --listen, "0.0.0.0:9473"]
          env:
            - {name: NCCL_KEEL_QUERY_DIR, value: /var/lib/keel}
          ports:
            - {name: metrics, containerPort: 9473}
          readinessProbe:
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 1Gi}
          securityContext:
            # A job answers only its own user and root, and its socket's folder is closed to others.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/keel}
      # As a container's first process, keel ignores SIGTERM. It has nothing to save.
      terminationGracePeriodSeconds: 1
      volumes:
        - name: programs
          hostPath: {path: /opt/keel, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/keel, type: DirectoryOrCreate}
