# One PostgreSQL for the usage records and keys of all replicas. Where you have a managed one, use that instead.
# It has no backups of its own. kubernetes.yaml says how to make the secret.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tally-postgresql
spec:
  serviceName: tally-postgresql
  selector:
    matchLabels: {app: tally-postgresql}
  template:
    metadata:
      labels: {app: tally-postgresql}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 999  # the image's postgres
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgresql
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: tally}
            - {name: PGDATA, value: /var/lib/postgresql/data/tally}  # a volume's own root is not empty
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: tally, key: PGPASSWORD}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          ports:
            - {name: postgresql, containerPort: 5432}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=tally]
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tally-postgresql
spec:
  selector: {app: tally-postgresql}
  ports:
    - {name: postgresql, port: 5432, targetPort: postgresql}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tally-postgresql
spec:
  podSelector:
    matchLabels: {app: tally-postgresql}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: postgresql}]
      from:
        - podSelector:
            matchLabels: {app: tally}
