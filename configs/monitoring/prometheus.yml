# Use it with: prometheus --config.file configs/monitoring/prometheus.yml
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: brim
    static_configs:
      - targets: ["127.0.0.1:8000"]
