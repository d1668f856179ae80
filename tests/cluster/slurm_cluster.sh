#!/usr/bin/env bash
# Starts a Slurm cluster of two nodes, with its state in the folder $1, and prints "ready" once it takes jobs.
# Run it as root, in network and PID namespaces of its own.
set -e
cd "$1"
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
mkdir state one two
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$1/munge.sock" --pid-file munge.pid --seed-file munge.seed 2> munge.log &
echo CgroupPlugin=cgroup/v1 > cgroup.conf
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$1/munge.sock,cred_expire=5
StateSaveLocation=$1/state
SlurmdSpoolDir=$1/%n
SlurmctldPidFile=$1/slurmctld.pid
SlurmdPidFile=$1/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=one NodeAddr=127.0.0.1 NodeHostname=one Port=7001 CPUs=2
NodeName=two NodeAddr=127.0.0.2 NodeHostname=two Port=7002 CPUs=2
PartitionName=main Nodes=one,two Default=YES
END
until [ -S munge.sock ]; do sleep 0.1; done
export SLURM_CONF=$1/slurm.conf
slurmctld -D 2> slurmctld.log &
slurmd -D -N one 2> one.log &
slurmd -D -N two 2> two.log &
until [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]; do sleep 0.2; done
srun --nodes=2 true
echo ready
wait
