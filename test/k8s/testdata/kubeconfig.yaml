apiVersion: v1
kind: Config
current-context: test
contexts:
  - {name: test, context: {cluster: test, user: admin}}
clusters:
  - {name: test, cluster: {server: "https://${ADDRESS}:6443", insecure-skip-tls-verify: true}}
users:
  - {name: admin, user: {token: "${TOKEN}"}}
