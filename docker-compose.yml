# A playground: Airflow with Postgres, and ClickHouse with two shards. Its passwords are public, so every port is
# bound to 127.0.0.1. The profile `replicated` adds two replicas behind a balancer. See docs/shards.md.
name: airflow-kmeans

x-clickhouse: &clickhouse
  image: clickhouse/clickhouse-server:26.7.5.10
  ulimits:
    nofile: 262144
  healthcheck:
    test: [CMD, clickhouse-client, --user, kmeans, --password, kmeans, --query, SELECT 1]
    interval: 5s
    retries: 30

x-replica: &replica
  <<: *clickhouse
  profiles: [replicated]
  depends_on: [keeper]

x-airflow: &airflow
  build:
    context: .
    dockerfile: docker/Dockerfile
  environment:
    AIRFLOW__API__BASE_URL: http://127.0.0.1:8080
    AIRFLOW__API__SECRET_KEY: playground
    AIRFLOW__API_AUTH__JWT_SECRET: a-playground-secret-that-is-long-enough-for-the-signing-algorithm
    AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "False"
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__FERNET_KEY: ""
    AIRFLOW__CORE__LOAD_EXAMPLES: "False"
    AIRFLOW__CORE__PARALLELISM: "12"
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:airflow@postgres/airflow
    AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME: "0.1"
    AIRFLOW_CONN_CLICKHOUSE_DEFAULT: clickhouse://kmeans:kmeans@clickhouse-1:8123/default
    AIRFLOW_CONN_CLICKHOUSE_REPLICATED: clickhouse://kmeans:kmeans@balancer:8123/demo
    AIRFLOW_CONN_CLICKHOUSE_SHARD_1: clickhouse://kmeans:kmeans@clickhouse-1:8123/default
    AIRFLOW_CONN_CLICKHOUSE_SHARD_2: clickhouse://kmeans:kmeans@clickhouse-2:8123/default
  volumes:
    - ./dags:/opt/airflow/dags/examples:ro
    - ./docker/dags:/opt/airflow/dags/sharded:ro
    - airflow-logs:/opt/airflow/logs
  depends_on:
    migrate: { condition: service_completed_successfully }
    load-demo: { condition: service_completed_successfully }

services:
  postgres:
    image: postgres:16.4
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: airflow
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, airflow]
      interval: 5s
      retries: 30

  clickhouse-1:
    <<: *clickhouse
    ports: ["127.0.0.1:8123:8123"]
    volumes:
      - clickhouse-1:/var/lib/clickhouse
      - &cluster ./docker/clickhouse/cluster.xml:/etc/clickhouse-server/config.d/cluster.xml:ro
      - &users ./docker/clickhouse/users.xml:/etc/clickhouse-server/users.d/kmeans.xml:ro

  clickhouse-2:
    <<: *clickhouse
    ports: ["127.0.0.1:8124:8123"]
    volumes:
      - clickhouse-2:/var/lib/clickhouse
      - *cluster
      - *users

  keeper:
    image: clickhouse/clickhouse-keeper:26.7.5.10
    profiles: [replicated]
    volumes:
      - keeper:/var/lib/clickhouse
      - ./docker/clickhouse/keeper.xml:/etc/clickhouse-keeper/keeper_config.xml:ro

  replica-1:
    <<: *replica
    hostname: replica-1
    volumes:
      - replica-1:/var/lib/clickhouse
      - &replication ./docker/clickhouse/replica.xml:/etc/clickhouse-server/config.d/replica.xml:ro
      - *users

  replica-2:
    <<: *replica
    hostname: replica-2
    volumes:
      - replica-2:/var/lib/clickhouse
      - *replication
      - *users

  create-replicated-databases:
    image: clickhouse/clickhouse-server:26.7.5.10
    profiles: [replicated]
    entrypoint: [bash, -ec]
    command:
      - |
        for host in replica-1 replica-2; do
          for database in demo test; do
            until clickhouse-client --host $$host --user kmeans --password kmeans --query "
              CREATE DATABASE IF NOT EXISTS $$database
              ENGINE = Replicated('/clickhouse/databases/$$database', '{shard}', '{replica}')"
            do sleep 2; done
          done
        done
    depends_on:
      replica-1: { condition: service_healthy }
      replica-2: { condition: service_healthy }

  balancer:
    image: haproxy:3.0.5
    profiles: [replicated]
    ports: ["127.0.0.1:8125:8123"]
    volumes: [./docker/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    depends_on:
      create-replicated-databases: { condition: service_completed_successfully }

  load-demo-on-replicas:
    <<: *airflow
    profiles: [replicated]
    entrypoint: [python, /opt/airflow/load_demo.py]
    command: ["clickhouse://kmeans:kmeans@balancer:8123"]
    restart: on-failure
    depends_on: [balancer]

  migrate:
    <<: *airflow
    command: db migrate
    depends_on:
      postgres: { condition: service_healthy }

  load-demo:
    <<: *airflow
    entrypoint: [python, /opt/airflow/load_demo.py]
    command: ["clickhouse://kmeans:kmeans@clickhouse-1:8123", "clickhouse://kmeans:kmeans@clickhouse-2:8123"]
    depends_on:
      clickhouse-1: { condition: service_healthy }
      clickhouse-2: { condition: service_healthy }

  api-server:
    <<: *airflow
    command: api-server
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      test: [CMD, curl, --fail, "http://127.0.0.1:8080/api/v2/monitor/health"]
      interval: 10s
      retries: 30

  scheduler:
    <<: *airflow
    command: scheduler
    healthcheck:
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]
      interval: 30s
      start_period: 60s

  dag-processor:
    <<: *airflow
    command: dag-processor
    healthcheck:
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]
      interval: 30s
      start_period: 60s

volumes:
  airflow-logs:
  clickhouse-1:
  clickhouse-2:
  keeper:
  postgres:
  replica-1:
  replica-2:
