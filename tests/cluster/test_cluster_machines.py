"""Runs on two network namespaces, which stand for two machines."""

from namespaces import ip, two_machines


def test_the_machines_have_no_link_but_to_each_other():
    with two_machines() as addresses:
        for name in addresses:
            links = ip("-n", name, "-brief", "link", "show", "up").splitlines()
            assert [link.split()[0].split("@")[0] for link in links] == ["lo", "cable"]
