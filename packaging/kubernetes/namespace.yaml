apiVersion: v1
kind: Namespace
metadata:
  name: forkd
  labels:
    # Whoever may make or enter pods here is root on the nodes. Keep workloads elsewhere.
    pod-security.kubernetes.io/enforce: privileged
