# A job on the Keel that daemonset.yaml installs. Its image needs rdma-core, and no Keel.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  restartPolicy: Never
  containers:
    - name: trainer
      image: your-image
      command: [/opt/keel/current/bin/keel, run, --, torchrun, --nproc-per-node, "8", train.py]
      env:
        # The node sees the job's status and faults there, and the job sees the node's drained NICs.
        - {name: NCCL_KEEL_QUERY_DIR, value: /var/lib/keel}
        - name: POD_NAME
          valueFrom:
            fieldRef: {fieldPath: metadata.name}
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
      securityContext:
        capabilities: {add: [IPC_LOCK]}
      resources:
        # A device plugin supplies the NICs, under a name that the administrator chose.
        limits: {nvidia.com/gpu: 8, rdma/hca_shared_devices_a: 1}
      volumeMounts:
        - {name: keel, mountPath: /opt/keel, readOnly: true}
        - {name: keel-state, mountPath: /var/lib/keel}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: keel
      hostPath: {path: /opt/keel, type: Directory}
    - name: keel-state
      hostPath: {path: /var/lib/keel, type: Directory}
    - name: shm
      emptyDir: {medium: Memory}
