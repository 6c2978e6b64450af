# The Helm chart, rendered with its defaults. Make the two Secrets first, as docs/deploying.md shows.
# This file is the output of:
#   helm template kvrelay deploy/helm/kvrelay --set secrets.existingSecret=kvrelay,secrets.tlsSecret=kvrelay-tls
---
# Source: kvrelay/templates/network.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvrelay
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels: {kvrelay/release: "kvrelay"}
  policyTypes: [Ingress]
  ingress:
    - from: # This release's pods may use any port, because KV transfers listen on random ports.
        - podSelector:
            matchLabels: {kvrelay/release: "kvrelay"}
---
# Source: kvrelay/templates/network.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvrelay-router
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      kvrelay/release: "kvrelay"
      kvrelay/role: router
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]

---
# Source: kvrelay/templates/disruption.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-router
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      kvrelay/release: "kvrelay"
      kvrelay/role: router
---
# Source: kvrelay/templates/disruption.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-prefill
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      kvrelay/release: "kvrelay"
      kvrelay/role: prefill
---
# Source: kvrelay/templates/disruption.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-decode
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      kvrelay/release: "kvrelay"
      kvrelay/role: decode

---
# Source: kvrelay/templates/router.yaml
apiVersion: v1
kind: Service
metadata:
  name: kvrelay
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
    kvrelay/release: "kvrelay"
    kvrelay/role: router
spec:
  type: ClusterIP
  selector:
    kvrelay/release: "kvrelay"
    kvrelay/role: router
  ports:
    - {name: api, port: 8000, targetPort: 8000, appProtocol: https}
---
# Source: kvrelay/templates/workers.yaml
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-prefill
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  selector:
    kvrelay/release: "kvrelay"
    kvrelay/role: prefill
  ports:
    - {name: grpc, port: 9000}
---
# Source: kvrelay/templates/workers.yaml
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-decode
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  selector:
    kvrelay/release: "kvrelay"
    kvrelay/role: decode
  ports:
    - {name: grpc, port: 9000}

---
# Source: kvrelay/templates/router.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-router
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: "100%", maxUnavailable: 0}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels:
      kvrelay/release: "kvrelay"
      kvrelay/role: router
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: kvrelay
        app.kubernetes.io/name: kvrelay
        app.kubernetes.io/version: 0.1.0
        kvrelay/release: kvrelay
        kvrelay/role: router
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 55
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - labelSelector:
            matchLabels:
              kvrelay/release: kvrelay
              kvrelay/role: router
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: models
          emptyDir: {}
        - name: tls
          secret: {secretName: "kvrelay-tls"}
      containers:
        - name: router
          image: "kvrelay:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: hf-token, optional: true}
            - name: KVRELAY_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: admin-key}
            - name: KVRELAY_API_KEY
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: api-key}
            - name: KVRELAY_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: cluster-secret}
            - name: KVRELAY_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: metrics-key}
          volumeMounts:
            - {name: home, mountPath: /home/kvrelay}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
            - {name: tls, mountPath: /etc/kvrelay/tls, readOnly: true}
          command: [kvrelay-router]
          args:
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - --drain-timeout=30
            - "--host=0.0.0.0"
            - "--port=8000"
            - "--ssl-certfile=/etc/kvrelay/tls/tls.crt"
            - "--ssl-keyfile=/etc/kvrelay/tls/tls.key"
            - --prefill=kvrelay-prefill:9000
            - --decode=kvrelay-decode:9000
          ports:
            - {name: api, containerPort: 8000}
          lifecycle:
            preStop: # Keep serving until the Service has stopped sending requests to this pod.
              exec: {command: [sleep, "5"]}
          startupProbe:
            httpGet: {path: /health, port: api, scheme: HTTPS}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: api, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: api, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5

---
# Source: kvrelay/templates/workers.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-prefill
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 60 # An old worker stays until routers have found its successor in DNS.
  progressDeadlineSeconds: 2460
  selector:
    matchLabels:
      kvrelay/release: "kvrelay"
      kvrelay/role: prefill
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: kvrelay
        app.kubernetes.io/name: kvrelay
        app.kubernetes.io/version: 0.1.0
        kvrelay/release: kvrelay
        kvrelay/role: prefill
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 55
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - labelSelector:
            matchLabels:
              kvrelay/release: kvrelay
              kvrelay/role: prefill
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: models
          emptyDir: {}
      containers:
        - name: prefill
          image: "kvrelay:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
            requests:
              cpu: "2"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: hf-token, optional: true}
            - name: KVRELAY_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: cluster-secret}
            - name: KVRELAY_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: metrics-key}
          volumeMounts:
            - {name: home, mountPath: /home/kvrelay}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
          command: [kvrelay-prefill]
          args:
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - --drain-timeout=30
            - "--device=cpu"
            - --host=$(POD_IP)
            - --port=9000
            - --metrics-port=9090
          ports:
            - {name: grpc, containerPort: 9000}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe: # Allows 2 minutes, because a worker that has lost a rank reloads by itself.
            httpGet: {path: /health, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
---
# Source: kvrelay/templates/workers.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-decode
  labels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: "kvrelay"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 60 # An old worker stays until routers have found its successor in DNS.
  progressDeadlineSeconds: 2460
  selector:
    matchLabels:
      kvrelay/release: "kvrelay"
      kvrelay/role: decode
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: kvrelay
        app.kubernetes.io/name: kvrelay
        app.kubernetes.io/version: 0.1.0
        kvrelay/release: kvrelay
        kvrelay/role: decode
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 55
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - labelSelector:
            matchLabels:
              kvrelay/release: kvrelay
              kvrelay/role: decode
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: models
          emptyDir: {}
      containers:
        - name: decode
          image: "kvrelay:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
            requests:
              cpu: "2"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: hf-token, optional: true}
            - name: KVRELAY_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: cluster-secret}
            - name: KVRELAY_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: "kvrelay", key: metrics-key}
          volumeMounts:
            - {name: home, mountPath: /home/kvrelay}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
          command: [kvrelay-decode]
          args:
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - --drain-timeout=30
            - "--device=cpu"
            - --host=$(POD_IP)
            - --port=9000
            - --metrics-port=9090
          ports:
            - {name: grpc, containerPort: 9000}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe: # Allows 2 minutes, because a worker that has lost a rank reloads by itself.
            httpGet: {path: /health, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
