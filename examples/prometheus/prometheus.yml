# Scrapes a scheduler whose page has a login, and an agent. docs/monitoring.md has the steps.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: trimfleet-scheduler
    scheme: https
    tls_config:
      # Relative to this file.
      ca_file: certs/prometheus/ca.pem
      cert_file: certs/prometheus/cert.pem
      key_file: certs/prometheus/key.pem
      # A --host of the scheduler's certificate.
      server_name: scheduler.example.com
    static_configs: [{targets: ["127.0.0.1:7480"]}]
  - job_name: trimfleet-agent
    static_configs: [{targets: ["127.0.0.1:7481"]}]
