apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: forkd
  namespace: forkd
  labels:
    app.kubernetes.io/name: forkd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: forkd
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # One daemon serves a store, so the old pod must go before the new one starts.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: forkd
    spec:
      nodeSelector:
        forkd: enabled
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      # The daemon reads its callers' groups and pending signals from /proc, and they are in other pods.
      hostPID: true
      # An eviction would take every sandbox of the node.
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Time to write every sandbox's changed memory to the store.
      terminationGracePeriodSeconds: 300
      containers:
        - name: forkd
          image: localhost/forkd:0.1.0
          # Options of `forkd mount`. Pods in this group may fork.
          args: [--group, "3675"]
          env:
            # Snapshots that every node should have, as words of the form TAG=REF.
            - name: FORKD_PULL
              value: ""
            - name: DOCKER_CONFIG
              value: /etc/forkd/registry
          securityContext:
            # Bidirectional propagation requires this. It also gives /dev/fuse, /dev/kvm and /dev/net/tun.
            privileged: true
            runAsUser: 0
          resources:
            # The sandboxes count as this pod's. Raise these to what they will use.
            requests:
              cpu: 500m
              memory: 1Gi
          # A first start may download Firecracker.
          startupProbe:
            exec:
              command: [forkd-pod, alive]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          readinessProbe:
            exec:
              command: [forkd-pod, ready]
            periodSeconds: 10
            timeoutSeconds: 10
          # Patient, because a restart costs every sandbox that cannot be hibernated.
          livenessProbe:
            exec:
              command: [forkd-pod, alive]
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [forkd-pod, hibernate]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # The tree's parent, since each daemon makes a new mount.
            - name: run
              mountPath: /run/forkd
              mountPropagation: Bidirectional
            - name: store
              mountPath: /var/lib/forkd
            - name: cache
              mountPath: /var/cache/forkd
            - name: shm
              mountPath: /dev/shm
            - name: registry
              mountPath: /etc/forkd/registry
              readOnly: true
      volumes:
        - name: run
          hostPath: {path: /run/forkd, type: DirectoryOrCreate}
        - name: store
          hostPath: {path: /var/lib/forkd, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: /var/cache/forkd, type: DirectoryOrCreate}
        # The keeper's run directory, which a runtime's default of 64 MiB would cramp.
        - name: shm
          emptyDir: {medium: Memory}
        # Logins for FORKD_PULL, if you make this secret.
        - name: registry
          secret:
            secretName: forkd-registry
            optional: true
            defaultMode: 0400
            items:
              - {key: .dockerconfigjson, path: config.json}
