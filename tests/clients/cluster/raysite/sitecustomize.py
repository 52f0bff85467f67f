"""Every process of the tests' Ray imports this first.

Even when it is given its address, Ray looks for its route to the internet to find one, and on a
node that joins a cluster no setting stops that.
"""

import ray._private.services

ray._private.services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
