scrape_configs:
  - job_name: kvbaton
    scrape_interval: 5s
    static_configs:
      - targets: ["router:30000"]
