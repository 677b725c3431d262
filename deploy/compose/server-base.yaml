# What tdx.yaml, snp.yaml and azure.yaml share. Start one of those. See docs/containers.md.
services:
  server:
    image: ${SEALGATE_IMAGE:-sealgate-server}
    restart: unless-stopped
    stop_grace_period: 60s # keep it 30 s or more above the gateway's drain_delay and drain_timeout
    ports:
      - 8443:8443
      - 127.0.0.1:9464:9464
    read_only: true
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
    security_opt: [no-new-privileges]
    tmpfs:
      - /dev/shm:exec,size=16g # the engine loads the kernels that it compiles from here
    volumes:
      - type: bind
        source: ${SEALGATE_DIR:?set it to the absolute path of the server folder}
        target: /etc/sealgate
        read_only: true
        bind: {create_host_path: false}
      - ${SEALGATE_DIR:?set it to the absolute path of the server folder}/state:/etc/sealgate/state
      - sealgate:/var/lib/sealgate # holds a public model
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
