# All the rights that the Kubernetes provider needs, in the benches' namespace alone:
#   kubectl --namespace benches apply --filename deploy/kubernetes.yaml
apiVersion: v1
kind: ServiceAccount
metadata: { name: benchyard }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: benchyard }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, delete] }
  # A WebSocket starts with GET; newer clusters ask for `create` as well.
  - { apiGroups: [""], resources: [pods/exec], verbs: [get, create] }
  - { apiGroups: [""], resources: [pods/log], verbs: [get] }
  # They carry the agent.
  - { apiGroups: [""], resources: [configmaps], verbs: [create, list, delete] }
  - { apiGroups: [""], resources: [resourcequotas], verbs: [list] }
  - { apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, get, list, update, delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: benchyard }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: benchyard }
subjects: [{ kind: ServiceAccount, name: benchyard }]
