global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: collector
    # Keeps the job and instance of the node that reported each series.
    honor_labels: true
    static_configs:
      - targets: [collector:8889]
