# What an administrator makes for each namespace that may use forkd. Pod Security forbids a hostPath
# in an ordinary pod, but allows a claim on one.
apiVersion: v1
kind: Namespace
metadata:
  name: forkd-example
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: forkd-example
spec:
  # With no node affinity, this is the directory of whichever node the pod is on.
  hostPath: {path: /run/forkd, type: DirectoryOrCreate}
  claimRef: {namespace: forkd-example, name: forkd}
  storageClassName: ""
  accessModes: [ReadWriteMany]
  persistentVolumeReclaimPolicy: Retain
  # Required, and not enforced.
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: forkd
  namespace: forkd-example
spec:
  volumeName: forkd-example
  storageClassName: ""
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Mi}
