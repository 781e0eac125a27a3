# HAProxy in front of the replicas of kubernetes.yaml. Clients then call http://tally-router:9000.
#   kubectl create configmap tally-router --from-file=scripts/deploy/haproxy.cfg
#   kubectl apply -f scripts/deploy/router.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: tally-router-replicas
data:
  # Each pod by its own name, so that every router sends a conversation to the same one. A name that does not resolve
  # is left out until it does. Add lines for more than eight replicas.
  replicas.cfg: |
    resolvers cluster
        parse-resolv-conf
        hold valid 2s
        hold nx 2s

    backend replicas from tally
        default-server resolvers cluster init-addr none
        server tally-0 "tally-0.${REPLICAS}"
        server tally-1 "tally-1.${REPLICAS}"
        server tally-2 "tally-2.${REPLICAS}"
        server tally-3 "tally-3.${REPLICAS}"
        server tally-4 "tally-4.${REPLICAS}"
        server tally-5 "tally-5.${REPLICAS}"
        server tally-6 "tally-6.${REPLICAS}"
        server tally-7 "tally-7.${REPLICAS}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tally-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: tally-router}
  template:
    metadata:
      labels: {app: tally-router}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300  # the image's stop signal lets open streams finish
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:2.6
          args: [haproxy, -f, /config/haproxy.cfg, -f, /config/replicas.cfg]
          env:
            - {name: TALLY_ROUTER, value: "0.0.0.0:9000"}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: REPLICAS, value: "tally-replicas.$(NAMESPACE).svc.cluster.local:9000"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: config, mountPath: /config}
          ports:
            - {name: openai, containerPort: 9000}
          readinessProbe:
            httpGet: {path: /router/health, port: openai}
            initialDelaySeconds: 5  # for the replicas' names to resolve, and their first checks
          lifecycle:
            preStop:  # the Service needs a moment to stop sending requests here
              exec:
                command: [sleep, "5"]
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: tally-router}
              - configMap: {name: tally-router-replicas}
---
apiVersion: v1
kind: Service
metadata:
  name: tally-router
spec:
  selector: {app: tally-router}
  ports:
    - {name: openai, port: 9000, targetPort: openai}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tally-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tally-router}
