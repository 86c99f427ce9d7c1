// A wallet on didcomm-node (SICPA's didcomm-rust) that follows the specifications to the letter.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { Message } from "didcomm-node";
import { decode, forLibrary, newPeer2 } from "./peer-dids.mjs";
import { BASIC_MESSAGE } from "./serve.mjs";

export const MEDIATION = "https://didcomm.org/coordinate-mediation/3.0/";
export const PICKUP = "https://didcomm.org/messagepickup/3.0/";

export class RustWallet {
  #secrets = new Map();
  #vault = {
    get_secret: async (id) => this.#secrets.get(id) ?? null,
    find_secrets: async (ids) => ids.filter((id) => this.#secrets.has(id)),
  };
  #resolver = { resolve: (did) => this.resolve(did) };
  #letters = [];

  async resolve(did) {
    return forLibrary(did, decode(did));
  }

  mint(uri) {
    return newPeer2(uri, this.curve);
  }

  requestHeaders() {
    return { return_route: "all" };
  }

  #newDid(uri) {
    const { did, secrets } = this.mint(uri);
    for (const secret of secrets) this.#secrets.set(secret.id, secret);
    return did;
  }

  async endpoint(scheme) {
    const { service } = await this.resolve(this.mediator);
    return service.map((s) => s.serviceEndpoint.uri).find((uri) => uri.startsWith(scheme));
  }

  pack(to, from, fields, options = {}) {
    const message = new Message({ id: randomUUID(), typ: "application/didcomm-plain+json", from, to: [to], ...fields });
    return message.pack_encrypted(to, from ?? null, null, this.#resolver, this.#vault, options);
  }

  async unpack(packed) {
    const [message] = await Message.unpack(packed, this.#resolver, this.#vault, {});
    return message.as_value();
  }

  async #post(url, body) {
    const response = await fetch(url, { method: "POST", body, headers: { "content-type": "application/didcomm-encrypted+json" } });
    assert.ok(response.ok, `HTTP ${response.status}`);
    return response.text();
  }

  async request(type, body) {
    const [packed] = await this.pack(this.mediator, this.account, { type, body, ...this.requestHeaders() }, { forward: false });
    return packed;
  }

  async ask(type, body, expectedType) {
    const reply = await this.unpack(await this.#post(await this.endpoint("http"), await this.request(type, body)));
    assert.equal(reply.from, this.mediator);
    if (expectedType) assert.equal(reply.type, expectedType);
    return reply;
  }

  async enrol({ mediator, url, curve = "X25519" }) {
    Object.assign(this, { mediator, url, curve });
    this.account = this.#newDid("didcomm:transport/queue");
    const grant = await this.ask(MEDIATION + "mediate-request", {}, MEDIATION + "mediate-grant");
    this.did = this.#newDid(grant.body.routing_did[0]);
    const update = { recipient_did: this.did, action: "add" };
    const { body } = await this.ask(MEDIATION + "recipient-update", { updates: [update] }, MEDIATION + "recipient-update-response");
    assert.deepEqual(body.updated[0], { ...update, result: "success" });
    return this.did;
  }

  /** The library finds the recipient's mediator and wraps the forward itself. */
  async send({ to, content, anonymous, options }) {
    const letter = { type: BASIC_MESSAGE, body: { content } };
    const [packed, { messaging_service }] = await this.pack(to, anonymous ? undefined : this.did, letter, options);
    await this.#post(messaging_service.service_endpoint, packed);
  }

  /** Forwards an envelope that looks right to the mediator, but whose tag does not verify. */
  async send_unreadable({ to }) {
    const [letter] = await this.pack(to, undefined, { type: BASIC_MESSAGE, body: {} }, { forward: false });
    const attachments = [{ data: { json: { ...JSON.parse(letter), tag: "A".repeat(22) } } }];
    const forward = { type: "https://didcomm.org/routing/2.0/forward", body: { next: to }, attachments };
    const [packed] = await this.pack(this.mediator, undefined, forward, { forward: false });
    await this.#post(await this.endpoint("http"), packed);
  }

  async read({ data }) {
    this.#letters.push((await this.unpack(JSON.stringify(data.json))).body.content);
  }

  acknowledge(attachments) {
    return this.ask(PICKUP + "messages-received", { message_id_list: attachments.map(({ id }) => id) }, PICKUP + "status");
  }

  async pickup() {
    const { attachments = [] } = await this.ask(PICKUP + "delivery-request", { limit: 10 });
    for (const attachment of attachments) await this.read(attachment);
    if (attachments.length) await this.acknowledge(attachments);
  }

  async queued() {
    return (await this.ask(PICKUP + "status-request", {}, PICKUP + "status")).body.message_count;
  }

  letters = () => this.#letters;
  close() {}
}
