-- A Wireshark dissector for braid's protocol, version 4, as docs/internals/protocol.md gives it. See README.md beside this file.

local braid = Proto("braid", "braid multipath transport")

local VERSION = 4
local HELLO_FLAGS_AT, FLAG_ENCRYPTS, PUBLIC_KEY = 72, 0x02, 32
local HEADER, CRC, TAG, PROOF = 20, 4, 16, 16
local HELLO_FIELDS, NIC, DATA_FIELDS, MESSAGE_ID, ACK_FIELDS, RANGE, SAMPLE = 80, 20, 25, 12, 28, 4, 7
local SECRET = 16
local KIND_HELLO, FLAG_SEALED = 1, 0x02
local PADDING, DATA = 0, 1
local FRAME_NAMES = {
    [0] = "PADDING", "DATA", "ACK", "POSTED", "ANNOUNCE", "CANCEL", "DEMAND", "GRANT", "CLOSE", "RESET",
    "NOTE", "TARGET", "SETTLED", "ABANDON", "RECEIPT", "DIVIDE", "ACCEPT",
}

local fields = {}
local function define(kind, name, title, ...)
    fields[name] = ProtoField[kind]("braid." .. name, title, ...)
end

define("uint8", "version", "Version")
define("uint8", "kind", "Kind", base.DEC, { [0] = "Frames", "Hello" })
define("bool", "ack_now", "Acknowledge now", 8, nil, 0x01)
define("bool", "sealed", "Sealed", 8, nil, FLAG_SEALED)
define("uint8", "class", "Traffic class", base.DEC, { [0] = "Normal", "Background", "Low", "High" }, 0xe0)
define("uint8", "lane", "Lane", base.DEC, nil, 0x01)
define("uint8", "shard", "Shard", base.DEC, nil, 0xfe)
define("uint64", "token", "Receiver's token or endpoint id", base.HEX)
define("uint64", "number", "Packet number or bond")
define("uint32", "crc", "CRC32C", base.HEX)
define("bytes", "ciphertext", "Encrypted frames")
define("bytes", "aead_tag", "AEAD tag")

define("ipv4", "hello.ip", "Address")
define("ipv6", "hello.ipv6", "Address")
define("uint16", "hello.steered_port", "Steered port")
define("uint16", "hello.plain_port", "Plain port")
define("uint64", "hello.endpoint", "Endpoint id", base.HEX)
define("uint16", "hello.key_check", "Key check", base.HEX)
define("uint16", "hello.presence_port", "Presence port")
define("uint32", "hello.serial", "Serial number")
define("uint64", "hello.token", "Sender's token", base.HEX)
define("uint64", "hello.echo", "Echoed token", base.HEX)
define("bool", "hello.confirmed", "Confirmed", 8, nil, 0x01)
define("uint8", "hello.shards", "Shards")
define("uint16", "hello.datagram", "Largest datagram")
define("uint32", "hello.credit", "Initial eager credit")
define("uint32", "hello.buffer", "Receive buffer")
define("bytes", "hello.secret", "Masked secret")
define("bytes", "hello.public_key", "Public key")
define("uint8", "hello.nics", "Further NICs")
define("bytes", "hello.proof", "Proof")

define("uint8", "frame", "Frame", base.DEC, FRAME_NAMES)
define("uint16", "length", "Length")
define("bytes", "extension", "Bytes of a later release")
define("uint32", "channel", "Channel")
define("uint32", "tag", "Tag")
define("uint32", "sequence", "Sequence")
define("string", "cause", "Cause")
define("bool", "data.eager", "Eager", 8, nil, 0x01)
define("bool", "data.writable", "Writable", 8, nil, 0x02)
define("uint64", "data.offset", "Offset")
define("uint64", "data.total", "Total length")
define("uint32", "data.length", "Payload length")
define("bytes", "data.payload", "Payload")
define("uint64", "ack.largest", "Largest number")
define("uint64", "ack.credit", "Eager credit")
define("uint32", "ack.marked", "Bytes marked CE")
define("uint16", "ack.senders", "Senders")
define("uint32", "ack.clock_ns", "Clock (ns)")
define("uint64", "ack.first", "First number")
define("uint64", "ack.last", "Last number")
define("uint64", "ack.sample", "Sampled packet")
define("uint32", "ack.hold_ns", "Hold (ns)")
define("bool", "ack.steered", "Came by AF_XDP", 8, nil, 0x01)
define("bool", "ack.stalled", "Receiver stalled", 8, nil, 0x02)
define("uint64", "cancel.capacity", "Capacity of the receive")
define("uint64", "demand.wanted", "Wanted")
define("uint64", "demand.sent", "Sent")
define("uint64", "demand.settled", "Settled")
define("uint64", "demand.lost", "Lost")
define("uint64", "grant", "Granted")
define("uint64", "reset.spent", "Credit spent")
define("uint32", "note.version", "Version of the note")
define("uint16", "generation", "RDMA generation")
define("uint8", "note.kind", "Kind of note", base.DEC, { [0] = "Refusal", "Offer", "Connected" })
define("uint64", "target.address", "Address", base.HEX)
define("uint64", "target.capacity", "Capacity of the receive")
define("uint32", "target.key", "Remote key", base.HEX)
define("uint8", "receipt.socket", "Socket")
define("uint64", "receipt.number", "Last chunk")
define("uint64", "divide.length", "Length of the whole message")
define("uint32", "divide.shards", "Shards", base.HEX)
define("uint32", "divide.ticket", "Ticket")
braid.fields = fields

local bad_crc = ProtoExpert.new("braid.bad_crc", "Bad CRC32C", expert.group.CHECKSUM, expert.severity.ERROR)
local malformed = ProtoExpert.new("braid.malformed", "Malformed", expert.group.MALFORMED, expert.severity.ERROR)
local undecoded = ProtoExpert.new("braid.undecoded", "Not decoded", expert.group.UNDECODED, expert.severity.NOTE)
braid.experts = { bad_crc, malformed, undecoded }

braid.prefs.ports = Pref.range("UDP ports", "", "Ports that are braid's whatever they carry: BRAID_PORTS", 65535)

local crc_table = {}
for byte = 0, 255 do
    local crc = byte
    for _ = 1, 8 do
        crc = bit.bxor(bit.rshift(crc, 1), bit.band(crc, 1) == 1 and 0x82f63b78 or 0)
    end
    crc_table[byte] = crc
end

local function crc_holds(packet)
    local covered, crc = packet:len() - CRC, 0xffffffff
    local bytes = packet:raw(0, covered)
    for index = 1, covered do
        crc = bit.bxor(bit.rshift(crc, 8), crc_table[bit.band(bit.bxor(crc, bytes:byte(index)), 0xff)])
    end
    return bit.tobit(bit.bnot(crc)) == bit.tobit(packet(covered, CRC):le_uint())
end

-- Adds fields that lie end to end from `at`, given as name, size, name, size; returns where they end.
local function add_run(tree, bytes, at, ...)
    local run = { ... }
    for index = 1, #run, 2 do
        tree:add_le(fields[run[index]], bytes(at, run[index + 1]))
        at = at + run[index + 1]
    end
    return at
end

local function add_message_id(tree, bytes, at)
    add_run(tree, bytes, at, "channel", 4, "tag", 4, "sequence", 4)
    return ("%d/%d/%d"):format(bytes(at, 4):le_uint(), bytes(at + 4, 4):le_uint(), bytes(at + 8, 4):le_uint())
end

local function add_cause(tree, bytes, at, stop)
    if at < stop then
        tree:add_packet_field(fields.cause, bytes(at, stop - at), ENC_UTF_8)
    end
    return stop
end

local function add_ack(tree, bytes, at, stop)
    local largest, ranges, samples = bytes(at, 8):le_uint64(), bytes(at + 26, 1):uint(), bytes(at + 27, 1):uint()
    at = add_run(tree, bytes, at, "ack.largest", 8, "ack.credit", 8, "ack.marked", 4, "ack.senders", 2)
    at = add_run(tree, bytes, at, "ack.clock_ns", 4) + 2
    if at + ranges * RANGE + samples * SAMPLE > stop then
        return nil
    end
    for _ = 1, ranges do
        local last = largest - bytes(at, 2):le_uint()
        local first = last + 1 - bytes(at + 2, 2):le_uint()
        local range = tree:add(bytes(at, RANGE), "Range " .. tostring(first) .. "-" .. tostring(last))
        range:add(fields["ack.first"], bytes(at + 2, 2), first)
        range:add(fields["ack.last"], bytes(at, 2), last)
        at = at + RANGE
    end
    for _ = 1, samples do
        local sample = tree:add(fields["ack.sample"], bytes(at, 2), largest - bytes(at, 2):le_uint())
        add_run(sample, bytes, at + 2, "ack.hold_ns", 4, "ack.steered", 1)
        at = add_run(sample, bytes, at + 6, "ack.stalled", 1)
    end
    return at, tostring(largest)
end

local function add_control(tree, bytes, at)
    return at + MESSAGE_ID, add_message_id(tree, bytes, at)
end

-- By name, the least length of each frame that has one, and a function that adds its fields. That returns where they
-- end, or nil if they overrun the frame, and perhaps a summary.
local sized_frames = {
    ACK = { ACK_FIELDS, add_ack },
    POSTED = { MESSAGE_ID, add_control },
    ANNOUNCE = { MESSAGE_ID, add_control },
    CANCEL = { MESSAGE_ID + 8, function(tree, bytes, at)
        local id = add_message_id(tree, bytes, at)
        return add_run(tree, bytes, at + MESSAGE_ID, "cancel.capacity", 8), id
    end },
    DEMAND = { 32, function(tree, bytes, at)
        return add_run(tree, bytes, at, "demand.wanted", 8, "demand.sent", 8, "demand.settled", 8, "demand.lost", 8)
    end },
    GRANT = { 8, function(tree, bytes, at)
        return add_run(tree, bytes, at, "grant", 8)
    end },
    CLOSE = { 0, add_cause },
    ABANDON = { 0, add_cause },
    RESET = { 12, function(tree, bytes, at, stop)
        return add_cause(tree, bytes, add_run(tree, bytes, at, "channel", 4, "reset.spent", 8), stop)
    end },
    NOTE = { 7, function(tree, bytes, at, stop)
        add_run(tree, bytes, at, "note.version", 4, "generation", 2, "note.kind", 1)
        return stop
    end },
    TARGET = { MESSAGE_ID + 20, function(tree, bytes, at)
        local id = add_message_id(tree, bytes, at)
        at = add_run(tree, bytes, at + MESSAGE_ID, "target.address", 8, "target.capacity", 6, "target.key", 4)
        return add_run(tree, bytes, at, "generation", 2), id
    end },
    SETTLED = { MESSAGE_ID, add_control },
    DIVIDE = { MESSAGE_ID + 14, function(tree, bytes, at)
        local id = add_message_id(tree, bytes, at)
        return add_run(tree, bytes, at + MESSAGE_ID, "divide.length", 6, "divide.shards", 4, "divide.ticket", 4), id
    end },
    ACCEPT = { MESSAGE_ID, add_control },
    RECEIPT = { 7, function(tree, bytes, at)
        return add_run(tree, bytes, at, "receipt.socket", 1, "receipt.number", 6)
    end },
}
local unknown_frame = { 0, function(_, _, at) return at end }

-- `body_end` is on the wire, and may lie beyond `stop`, where the capture ends.
local function add_data(tree, bytes, at, stop, body_end)
    if at + DATA_FIELDS > stop then
        return nil
    end
    tree:add(fields["data.eager"], bytes(at, 1))
    tree:add(fields["data.writable"], bytes(at, 1))
    local id, offset = add_message_id(tree, bytes, at + 1), bytes(at + 1 + MESSAGE_ID, 6):le_uint64()
    at = add_run(tree, bytes, at + 1 + MESSAGE_ID, "data.offset", 6, "data.total", 6)
    tree:add(fields["data.length"], body_end - at):set_generated()
    if at < stop then
        tree:add(fields["data.payload"], bytes(at, stop - at))
    end
    return stop, ("%s %s+%d"):format(id, tostring(offset), body_end - at)
end

local function add_sized(tree, bytes, at, stop, name)
    local least, add_fields = table.unpack(sized_frames[name] or unknown_frame)
    local length = at + 2 <= stop and bytes(at, 2):le_uint()
    if not length or length < least or at + 2 + length > stop then
        return nil
    end
    at = add_run(tree, bytes, at, "length", 2)
    local known_end, summary = add_fields(tree, bytes, at, at + length)
    if known_end and known_end < at + length then
        tree:add(fields.extension, bytes(known_end, at + length - known_end))
    end
    return known_end and at + length, summary
end

-- Returns a summary, and whether every frame was whole.
local function add_frames(tree, bytes, stop, body_end)
    local at, summaries = HEADER, {}
    while at and at < stop do
        local kind = bytes(at, 1):uint()
        local name, frame = FRAME_NAMES[kind] or "UNKNOWN", tree:add(fields.frame, bytes(at, 1))
        local after, summary = stop, nil
        if kind == DATA then
            after, summary = add_data(frame, bytes, at + 1, stop, body_end)
        elseif kind ~= PADDING then
            after, summary = add_sized(frame, bytes, at + 1, stop, name)
        end
        frame:set_len((after or stop) - at)
        summaries[#summaries + 1] = summary and name .. " " .. summary or name
        at = after
    end
    return #summaries > 0 and table.concat(summaries, ", ") or "PING", at ~= nil
end

local function add_nic(tree, bytes, at)
    if bytes:raw(at, 12) == string.rep("\0", 10) .. "\255\255" then
        tree:add(fields["hello.ip"], bytes(at + 12, 4))
    else
        tree:add(fields["hello.ipv6"], bytes(at, 16))
    end
    return add_run(tree, bytes, at + 16, "hello.steered_port", 2, "hello.plain_port", 2)
end

local function add_hello(tree, bytes, body_end)
    local proof = body_end - PROOF
    if proof < HEADER + HELLO_FIELDS or body_end > bytes:len() then
        return "HELLO", false
    end
    local at = add_run(tree, bytes, add_nic(tree, bytes, HEADER),
        "hello.endpoint", 8, "hello.key_check", 2, "hello.presence_port", 2, "hello.serial", 4, "hello.token", 8,
        "hello.echo", 8, "hello.confirmed", 1, "hello.shards", 1, "hello.datagram", 2, "hello.credit", 4,
        "hello.buffer", 4)
    tree:add(fields["hello.secret"], bytes(at, SECRET))
    at = at + SECRET
    if bit.band(bytes(HELLO_FLAGS_AT, 1):uint(), FLAG_ENCRYPTS) ~= 0 then
        if at + PUBLIC_KEY > proof then
            return "HELLO", false
        end
        tree:add(fields["hello.public_key"], bytes(at, PUBLIC_KEY))
        at = at + PUBLIC_KEY
    end
    if at < proof then
        local count = bytes(at, 1):uint()
        if at + 1 + count * NIC > proof then
            return "HELLO", false
        end
        local nics = tree:add(fields["hello.nics"], bytes(at, 1))
        at = at + 1
        for _ = 1, count do
            at = add_nic(nics, bytes, at)
        end
    end
    if at < proof then
        tree:add(fields.extension, bytes(at, proof - at))
    end
    tree:add(fields["hello.proof"], bytes(proof, PROOF))
    return "HELLO", true
end

local function is_sealed(bytes)
    return bit.band(bytes(2, 1):uint(), FLAG_SEALED) ~= 0
end

-- `length` is the packet's on the wire; a capture may hold less of it. Returns a summary.
local function add_packet(root, bytes, length)
    local tree, is_whole = root:add(braid, bytes()), bytes:len() == length
    if bytes:len() < HEADER or length < HEADER + (is_sealed(bytes) and TAG or CRC) then
        tree:add_proto_expert_info(is_whole and malformed or undecoded, "Too short for a packet")
        return "too short"
    end
    add_run(tree, bytes, 0, "version", 1)
    if bytes(0, 1):uint() ~= VERSION or bytes(1, 1):uint() > KIND_HELLO then
        add_run(tree, bytes, 4, "token", 8)
        tree:add_proto_expert_info(undecoded, "A version or kind that this dissector does not know")
        return "unknown version or kind"
    end
    add_run(tree, bytes, 1, "kind", 1, "ack_now", 1)
    add_run(tree, bytes, 2, "sealed", 1)
    add_run(tree, bytes, 2, "class", 1, "shard", 1)
    add_run(tree, bytes, 3, "lane", 1, "token", 8, "number", 8)
    local number = "#" .. tostring(bytes(12, 8):le_uint64()) .. " "
    if is_sealed(bytes) then
        if is_whole then
            tree:add(fields.ciphertext, bytes(HEADER, length - HEADER - TAG))
            tree:add(fields.aead_tag, bytes(length - TAG, TAG))
        end
        return number .. "SEALED"
    end
    local body_end, summary, is_sound = length - CRC, nil, nil
    if bytes(1, 1):uint() == KIND_HELLO then
        number, summary, is_sound = "", add_hello(tree, bytes, body_end)
    else
        summary, is_sound = add_frames(tree, bytes, math.min(body_end, bytes:len()), body_end)
    end
    if not is_sound then
        tree:add_proto_expert_info(is_whole and malformed or undecoded, "Fields run past the end")
    end
    if is_whole then
        local crc = tree:add_le(fields.crc, bytes(body_end, CRC))
        if not crc_holds(bytes) then
            crc:add_proto_expert_info(bad_crc)
        end
    end
    return number .. summary
end

-- A host's own capture shows a batch as one datagram, before GSO or after GRO. Its packets have one size, but for the
-- last, so the second is where the token comes again in a header.
local function packet_size(bytes)
    if bytes:len() < 2 * HEADER then
        return bytes:reported_len()
    end
    local raw, token = bytes:raw(), bytes:raw(4, 8)
    local found = raw:find(token, HEADER + CRC + 5, true)
    while found do
        local size = found - 5
        if raw:byte(size + 1) == VERSION and (is_sealed(bytes) or crc_holds(bytes(0, size):tvb())) then
            return size
        end
        found = raw:find(token, found + 1, true)
    end
    return bytes:reported_len()
end

function braid.dissector(bytes, info, root)
    local size, summaries = packet_size(bytes), {}
    for at = 0, bytes:len() - 1, math.max(size, 1) do
        local packet = bytes(at, math.min(size, bytes:len() - at)):tvb()
        summaries[#summaries + 1] = add_packet(root, packet, math.min(size, bytes:reported_len() - at))
    end
    info.cols.protocol = "braid"
    info.cols.info = (summaries[1] or "empty") .. (#summaries > 1 and (" and %d more"):format(#summaries - 1) or "")
    return bytes:len()
end

-- Tokens of packets that passed their CRC. They identify those that cannot: sealed, damaged or cut by the capture.
local tokens = {}

function braid.init()
    tokens = {}
end

braid:register_heuristic("udp", function(bytes, info, root)
    if bytes:len() < HEADER + CRC or bytes(0, 1):uint() ~= VERSION or bytes(1, 1):uint() > KIND_HELLO then
        return false
    end
    local is_hello, size = bytes(1, 1):uint() == KIND_HELLO, packet_size(bytes)
    if is_hello or not tokens[bytes:raw(4, 8)] then
        if size > bytes:len() or not crc_holds(bytes(0, size):tvb()) then
            return false
        end
        tokens[is_hello and size >= HEADER + HELLO_FIELDS and bytes:raw(56, 8) or bytes:raw(4, 8)] = true
    end
    braid.dissector(bytes, info, root)
    return true
end)

local udp_ports, registered = DissectorTable.get("udp.port"), ""
udp_ports:add_for_decode_as(braid)

function braid.prefs_changed()
    if registered ~= "" then
        udp_ports:remove(registered, braid)
    end
    registered = braid.prefs.ports
    if registered ~= "" then
        udp_ports:add(registered, braid)
    end
end
