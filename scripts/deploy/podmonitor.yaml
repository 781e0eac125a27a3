# Has the Prometheus Operator scrape the pods of kubernetes.yaml. A cluster without the operator refuses this kind.
#   kubectl apply -f scripts/deploy/podmonitor.yaml
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tally
spec:
  selector:
    matchLabels: {app: tally}
  podMetricsEndpoints:
    - {port: metrics, path: /metrics, interval: 15s}
    - {port: openai, path: /metrics, interval: 15s}  # the gateway's refusals
