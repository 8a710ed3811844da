// Puts, gets and watches through the endpoint given, with the npm package etcd3. It
// prints "ready", and makes its rounds once a line has come on standard input.
const assert = require('node:assert');
const { once } = require('node:events');
const { Etcd3 } = require('etcd3');

async function main() {
  const client = new Etcd3({ hosts: process.argv[2] });
  const watcher = await client.watch().key('node').create();
  const seen = [];
  watcher.on('put', (kv) => seen.push(kv.value.toString()));
  console.log('ready');
  await once(process.stdin, 'data');

  const written = Array.from({ length: 30 }, (_, i) => String(i));
  for (const value of written) {
    await client.put('node').value(value);
    assert.strictEqual(await client.get('node').string(), value);
  }
  while (seen.length < written.length) await once(watcher, 'put');
  assert.deepStrictEqual(seen, written);
}

main().then(() => process.exit(0), (err) => { console.error(err); process.exit(1); });
