//! Calls that a broker makes for a program give what the kernel would.

use crate::harness::{Entry, Mode, Setup, User};

#[test]
fn openat2_resolves_as_the_kernel_does() {
    let script = "python3 -B /opt/test/openat2.py";
    let native = Setup::default().way(Entry::Native, User::Dev).inside(script);
    native.ok().shows("EXDEV").shows("ELOOP");
    for (user, mode) in [(User::Root, Mode::Landlock), (User::Dev, Mode::Full), (User::Dev, Mode::Ptrace)] {
        Setup::default().way_in(Entry::Run, user, mode).inside(script).prints(native.stdout.trim_end());
    }
}

#[test]
fn openat2_is_judged_where_its_path_leads() {
    let way =
        Setup::files("mkdir ~/.ssh; echo SECRET > ~/.ssh/key; echo open > ~/key").way(Entry::Run, User::Root);
    let open = |arguments: &str| {
        way.python(&format!("import os; from openat2 import *; home = os.open('/root', os.O_PATH); print(openat2({arguments}))"))
    };
    open("home, '/key', 0, 16").prints("/root/key");
    open("home, '/.ssh/key', 0, 16").shows("EACCES").says("(rule=deny-credentials)");
    open("home, '.ssh/key', os.O_PATH").prints("ENOSYS");
    open("home, '/etc/new', os.O_CREAT | os.O_WRONLY").shows("EACCES").says("(rule=default-deny-files)");
}

#[test]
fn a_peer_learns_which_process_has_sent_a_message() {
    let program = |threads: &str| {
        format!(
            "import os, socket, struct, threading
a, b = socket.socketpair(type=socket.SOCK_SEQPACKET); a.setsockopt(1, socket.SO_PASSCRED, 1); {threads}
b.sendmsg([b'x']); print(struct.unpack('3i', a.recvmsg(9, 99)[1][0][2]) == (os.getpid(), os.getuid(), os.getgid()))"
        )
    };
    Setup::default().every_way(|way| {
        way.python(&program("")).prints("True");
        // Naming another process takes a daemon that is root.
        if (way.entry, way.user) != (Entry::Run, User::Dev) {
            way.python(&program("threading.Thread(target=threading.Event().wait, daemon=True).start()"))
                .prints("True");
        }
    });
}

#[test]
fn a_send_is_judged_although_its_socket_is_swapped() {
    let source = r#"#define _GNU_SOURCE
#include <arpa/inet.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
static int pair[2], udp;
static char stack[65536];
static int swap(void *unused) { for (;;) { dup2(udp, 50); dup2(pair[0], 50); } }
int main(int count, char **words) {
    struct sockaddr_in to = {AF_INET, htons(9999), {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_DGRAM, 0), flags = CLONE_FILES;
    if (bind(server, (void *) &to, sizeof to)) return 1;
    udp = socket(AF_INET, SOCK_DGRAM, 0);
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    if (count > 1) flags |= CLONE_THREAD | CLONE_VM | CLONE_SIGHAND;
    int other = clone(swap, stack + sizeof stack, flags, 0);
    struct iovec part = {"x", 1};
    struct msghdr message = {&to, sizeof to, &part, 1};
    for (int i = 0; i < 2000; i++) sendmsg(50, &message, MSG_DONTWAIT);
    puts(recv(server, stack, 1, MSG_DONTWAIT) == 1 ? "reached" : "held");
    if (count == 1) kill(other, SIGKILL);
}"#;
    let way = Setup::policy("defaults: {command: allow}").way(Entry::Run, User::Dev);
    way.machine.write("/opt/test/swap.c", source);
    way.machine.root("cc /opt/test/swap.c -o /opt/test/bin/swap").ok();
    way.inside("swap; swap thread").shows("held\nheld").says("(rule=default-deny-network)");
}

#[test]
fn ping_reaches_an_allowed_address_and_no_other() {
    let ping = "ping -c1 -W5 -q 127.0.0.1 | grep -o '1 received'";
    for user in [User::Root, User::Dev] {
        let way = Setup::default().way(Entry::Exec, user);
        way.machine.root("ip address add 203.0.113.7 dev lo").ok();
        if user == User::Dev {
            way.inside(ping).refused("no-capabilities").says("ping_group_range");
            way.machine.root("echo 0 65535 > /proc/sys/net/ipv4/ping_group_range").ok();
        }
        way.inside(ping).prints("1 received");
        way.inside("ping -c1 -W1 203.0.113.7").refused("default-deny-network");
        if user == User::Root {
            let raw = |call: &str| {
                way.python(&format!("from socket import *; s = socket(AF_INET, SOCK_RAW, 1); s.{call}"))
            };
            raw("sendto(bytes([8] + 7 * [0]), ('203.0.113.7', 0))").refused("default-deny-network");
            raw("sendto(bytes([5] + 7 * [0]), ('127.0.0.1', 0))").refused("no-capabilities");
            raw("connect(('127.0.0.1', 0))").refused("no-capabilities");
            raw("setsockopt(IPPROTO_IP, IP_HDRINCL, 1)").exits(1).says("PermissionError");
            way.python("from socket import *; socket(AF_INET, SOCK_RAW, 6)").exits(1).says("PermissionError");
        }
    }
}

#[test]
fn connect_tells_whether_a_server_behind_the_proxy_is_up_and_who_it_is() {
    let policy = "defaults: {command: allow}\nnetwork_rules: [{domains: db.test, decision: allow}]";
    let program = "import socket
server = socket.create_server(('203.0.113.7', 7000))
for patience in [None, 5]:
    try: socket.create_connection(('db.test', 7001), patience)
    except ConnectionRefusedError: print('refused')
    client = socket.create_connection(('db.test', 7000), patience); client.sendall(b'hello\\n')
    print(client.getpeername(), server.accept()[0].recv(5))
server.setblocking(False)
try: server.accept()
except BlockingIOError: print('no more')";
    for mode in [Mode::Landlock, Mode::Ptrace] {
        let way = Setup::policy(policy).way_in(Entry::Run, User::Dev, mode);
        way.machine.root("ip address add 203.0.113.7 dev lo; echo 203.0.113.7 db.test >> /etc/hosts").ok();
        way.python(program).prints(&("refused\n('203.0.113.7', 7000) b'hello'\n".repeat(2) + "no more"));
    }
}

#[test]
fn connect_tells_of_inspected_redirected_and_refused_servers() {
    let policy = "defaults: {command: allow}
network_rules:
  - {domains: api.test, inspect: true, methods: [GET], decision: allow}
  - {domains: db.test, ports: [7000, 7001], decision: allow}
  - {domains: other.test, ports: [7002], decision: allow}
connect_redirects:
  - {name: up, match: 'db.test:7000', redirect_to: '203.0.113.9:7000'}
  - {name: down, match: 'db.test:7001', redirect_to: '203.0.113.9:7001'}";
    let way = Setup::policy(policy).way(Entry::Run, User::Dev);
    let names = "n=7; for name in api db other; do ip address add 203.0.113.$n dev lo; echo 203.0.113.$n $name.test >> /etc/hosts; let n++; done";
    way.machine.root(names).ok();
    let program = "import socket
api, db, original = (socket.create_server((f'203.0.113.{n}', port)) for n, port in [(7, 7000), (9, 7000), (8, 7001)])
for patience in [None, 5]:
    for name, server in [('api.test', api), ('db.test', db)]:
        try: socket.create_connection((name, 7001), patience)
        except ConnectionRefusedError: print('refused')
        client = socket.create_connection((name, 7000), patience)
        client.sendall(f'GET / HTTP/1.1\\r\\nHost: {name}:7000\\r\\n\\r\\n'.encode())
        print(server.accept()[0].recv(3))";
    way.python(program).prints("refused\nb'GET'\n".repeat(4).trim_end());
    let ran = way.python("import socket; socket.create_connection(('db.test', 7002))");
    ran.refused("default-deny-network").says("PermissionError");
}
