# An unprivileged pod that forks the snapshot `box`. Its image has nothing of forkd.
apiVersion: v1
kind: Pod
metadata:
  name: hello
  namespace: forkd-example
spec:
  restartPolicy: Never
  nodeSelector:
    forkd: enabled
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    # Sandboxes belong to a uid, so give each tenant its own.
    runAsUser: 10001
    runAsGroup: 10001
    # The DaemonSet's --group.
    supplementalGroups: [3675]
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: hello
      image: busybox:1.37
      command:
        - sh
        - -ec
        - |
          until [ -d "$FORKD_ROOT/box" ]; do echo "waiting for $FORKD_ROOT/box" >&2; sleep 2; done
          exec "$FORKD_ROOT/box/run" uname -sr
      env:
        - name: FORKD_ROOT
          value: /run/forkd/tree
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        # With this propagation, the pod sees the tree of each new daemon.
        - name: forkd
          mountPath: /run/forkd
          mountPropagation: HostToContainer
  volumes:
    - name: forkd
      persistentVolumeClaim: {claimName: forkd}
