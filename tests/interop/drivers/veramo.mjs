// A Veramo agent with its own DIDComm handlers and in-memory stores.
import { randomUUID } from "node:crypto";
import { createAgent } from "@veramo/core";
import * as didcomm from "@veramo/did-comm";
import { DIDManager, MemoryDIDStore } from "@veramo/did-manager";
import { PeerDIDProvider, getResolver } from "@veramo/did-provider-peer";
import { DIDResolverPlugin } from "@veramo/did-resolver";
import { KeyManager, MemoryKeyStore, MemoryPrivateKeyStore } from "@veramo/key-manager";
import { KeyManagementSystem } from "@veramo/kms-local";
import { MessageHandler } from "@veramo/message-handler";
import { BASIC_MESSAGE, serve } from "./serve.mjs";

class Veramo {
  #sent = new Map();
  #letters = [];
  #routingDids = [];

  agent = createAgent({
    plugins: [
      new KeyManager({ store: new MemoryKeyStore(), kms: { local: new KeyManagementSystem(new MemoryPrivateKeyStore()) } }),
      new DIDManager({
        store: new MemoryDIDStore(),
        defaultProvider: "did:peer",
        providers: { "did:peer": new PeerDIDProvider({ defaultKms: "local" }) },
      }),
      new DIDResolverPlugin(getResolver()),
      new didcomm.DIDComm(),
      new MessageHandler({
        messageHandlers: [
          new didcomm.DIDCommMessageHandler(),
          new didcomm.CoordinateMediationRecipientMessageHandler(),
          new didcomm.CoordinateMediationV3RecipientMessageHandler(),
          new didcomm.PickupRecipientMessageHandler(),
        ],
      }),
      {
        eventTypes: ["DIDCommV2Message-received"],
        onEvent: async ({ data: { message } }) => {
          if (message.type === BASIC_MESSAGE) this.#letters.push(message.body.content);
        },
      },
    ],
    // The grant handlers look the request up in a data store, then add a service, which a did:peer cannot take.
    overrides: {
      dataStoreGetMessage: async ({ id }) => this.#sent.get(id),
      didManagerAddService: async ({ service }) => this.#routingDids.push(service.serviceEndpoint[0].uri),
    },
  });

  async #post(message, packing = "authcrypt", options = this.options) {
    const [to] = message.to;
    this.#sent.set(message.id, { from: message.from, to });
    const packedMessage = await this.agent.packDIDCommMessage({ message, packing, options });
    const sent = await this.agent.sendDIDCommMessage({ packedMessage, messageId: message.id, recipientDidUrl: to });
    return sent.returnMessage;
  }

  async #newDid(uri) {
    const service = { id: "#didcomm", type: "DIDCommMessaging", serviceEndpoint: { uri, accept: ["didcomm/v2"] } };
    return (await this.agent.didManagerCreate({ options: { num_algo: 2, service } })).did;
  }

  async enrol({ mediator, version = "3.0", enc }) {
    Object.assign(this, { mediator, options: enc && { enc } });
    this.account = this.did = await this.#newDid(mediator);
    if (version === "2.0") {
      // Veramo has no keylist-update, so its mail is addressed to the account's own DID.
      await this.#post(didcomm.createMediateRequestMessage(this.account, mediator));
    } else {
      await this.#post(didcomm.createV3MediateRequestMessage(this.account, mediator));
      this.did = await this.#newDid(this.#routingDids[0]);
      await this.update({ action: "add" });
    }
    return this.did;
  }

  async update({ action }) {
    const updates = [{ recipient_did: this.did, action }];
    return (await this.#post(didcomm.createV3RecipientUpdateMessage(this.account, this.mediator, updates))).data;
  }

  async query() {
    return (await this.#post(didcomm.createV3RecipientQueryMessage(this.account, this.mediator))).data;
  }

  async send({ to, content, anonymous }) {
    const from = anonymous ? undefined : this.did;
    const message = { id: randomUUID(), type: BASIC_MESSAGE, from, to: [to], body: { content } };
    await this.#post(message, anonymous ? "anoncrypt" : "authcrypt");
  }

  /** The envelope that `send` would hand to the recipient. */
  async pack({ to, content }) {
    const message = { id: randomUUID(), type: BASIC_MESSAGE, from: this.did, to: [to], body: { content } };
    return (await this.agent.packDIDCommMessage({ message, packing: "authcrypt" })).message;
  }

  async pickup() {
    this.delivery = await this.#post(didcomm.createV3DeliveryRequestMessage(this.account, this.mediator));
  }

  /** The pickup handler hides why an attachment failed, so this opens those of the last delivery again. */
  async read_errors() {
    const opening = this.delivery.attachments.map(({ data }) =>
      this.agent.unpackDIDCommMessage({ message: JSON.stringify(data.json) }),
    );
    return (await Promise.allSettled(opening)).filter(({ reason }) => reason).map(({ reason }) => String(reason));
  }

  async queued() {
    return (await this.#post(didcomm.createStatusRequestMessage(this.account, this.mediator))).data.message_count;
  }

  routing_dids = () => this.#routingDids;
  letters = () => this.#letters;
  close() {}
}

await serve(Veramo);
